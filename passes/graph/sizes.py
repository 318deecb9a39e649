"""Nodes for sizes that vary between calls."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from .editing import emit
from .values import Size, example, expression, is_tensor, shape, strides

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}
"""By the name of sympy's or torch's class of expression."""


class Sizes:
    """Computes sizes at the top of a graph, from its inputs alone."""

    def __init__(self, graph: Graph) -> None:
        self._nodes: dict[Size, Node] = {}
        self._questions: dict[Size, tuple[str, Node, int]] = {}
        for node in graph.find_nodes(op="placeholder"):
            self._last: Node = node
            if isinstance(example(node), torch.SymInt):
                self._nodes.setdefault(expression(example(node)), node)
            for method, read in (("size", shape), ("stride", strides)) if is_tensor(node) else ():
                for dim, size in enumerate(read(node)):
                    self._questions.setdefault(size, (method, node, dim))

    def from_inputs(self, size: Size) -> bool:
        if (
            isinstance(size, int)
            or size.is_Integer
            or size in self._nodes
            or size in self._questions
        ):
            return True
        if size.is_Pow and not size.exp.is_nonnegative:
            return False
        return type(size).__name__ in _FUNCTIONS and all(map(self.from_inputs, size.args))

    def node(self, size: Size) -> Node | int:
        """For a size that follows from the inputs."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self._nodes:
            if size in self._questions:
                self._nodes[size] = self._emit(*self._questions[size])
            else:
                combine = functools.partial(self._emit, _FUNCTIONS[type(size).__name__])
                self._nodes[size] = functools.reduce(combine, map(self.node, size.args))  # type: ignore[assignment]
        return self._nodes[size]

    def _emit(self, target: Any, *args: Any) -> Node:
        self._last = emit(self._last.next, target, *args)
        return self._last
