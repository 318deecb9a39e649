"""Nodes for sizes that vary between calls."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from .editing import emit
from .values import Size, example, expression, is_tensor, shape


class Sizes:
    """Computes each size at the earliest place in a graph where it is known."""

    def __init__(self, graph: Graph) -> None:
        self._nodes: dict[Size, Node] = {}
        self._dimensions: dict[Size, tuple[Node, int]] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                self._last_input = node
                if isinstance(example(node), torch.SymInt):
                    self._nodes.setdefault(expression(example(node)), node)
            for dim, size in enumerate(shape(node) if is_tensor(node) else ()):
                self._dimensions.setdefault(size, (node, dim))

    def from_inputs(self, size: Size) -> bool:
        """Whether the size follows from the graph's integer inputs by sums and products."""
        if isinstance(size, int) or size.is_Integer or size in self._nodes:
            return True
        return (size.is_Add or size.is_Mul) and all(map(self.from_inputs, size.args))

    def node(self, size: Size) -> Node | int:
        """For a size that follows from the inputs, or a product of dimensions of tensors."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self._nodes:
            if size in self._dimensions and not self.from_inputs(size):
                tensor, dim = self._dimensions[size]
                found = emit(self._after(tensor), "size", tensor, dim)
            elif size.is_Pow:
                found = self._combine(operator.pow, *map(self.node, size.args))
            else:
                combine = operator.add if size.is_Add else operator.mul
                terms = map(self.node, size.args)
                found = functools.reduce(functools.partial(self._combine, combine), terms)  # type: ignore[assignment]
            self._nodes[size] = found
        return self._nodes[size]

    def _combine(self, combine: Callable[..., Any], a: Node | int, b: Node | int) -> Node:
        return emit(self._after(*(x for x in (a, b) if isinstance(x, Node))), combine, a, b)

    def _after(self, *sources: Node) -> Node:
        latest: Node = max([self._last_input, *sources])
        return latest.next
