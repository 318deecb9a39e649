"""Sees a graph's tensors as views of values, and its sizes as polynomials."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..passes.graph import values as fake
from ..passes.graph.sizes import Sizes
from ..passes.graph.spellings import viewed
from ..passes.graph.values import example, is_tensor
from ..program.sizes import Size, product, symbol
from ..program.values import ProgramError, Role, View, require
from ..program.writer import Writer
from ..torch_internals.graphs import dotted, simpler_sizes


class GraphWriter(Writer):
    """Each tensor that is no view of another is a value. What cannot be said is a ProgramError."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.nodes: dict[int, Node] = {}
        """By a value's number."""
        self.symbols: list[Node | int] = []
        self._sizes = Sizes(graph)
        self._views: dict[Node, View] = {}
        self._polynomials: dict[fake.Size, Size] = {}
        tensors = list(filter(is_tensor, graph.nodes))
        self._dimensions = {size for node in tensors for size in fake.shape(node)}
        self._simpler = simpler_sizes(example(tensors[0]))

    def size(self, size: fake.Size) -> Size:
        """Whatever is no sum or product becomes a symbol, which the graph computes."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self._polynomials:
            self._polynomials[size] = self._polynomial(size)
        return self._polynomials[size]

    def _polynomial(self, size: fake.Size) -> Size:
        # Only a fixed symbol or a size that is no polynomial gains, so no replacement can circle.
        if (simpler := self._simpler.get(size)) is not None and (
            simpler.is_Integer if size.is_Symbol else not size.is_polynomial()
        ):
            return self.size(simpler)
        if size.is_Add or size.is_Mul:
            combine = operator.add if size.is_Add else operator.mul
            total: Size = functools.reduce(combine, map(self.size, size.args))
            return total
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return product([self.size(size.base)] * int(size.exp))
        # Strides hold max(1, size), and a call with a size of zero does not use them.
        if fake.is_at_least_one(size) and size not in self._dimensions:
            return self.size(size.args[1])
        require(self._sizes.from_inputs(size), f"the size {size} depends on a tensor's values")
        self.symbols.append(self._sizes.node(size))
        return symbol(len(self.symbols) - 1)

    def view(self, node: Any) -> View:
        if not is_tensor(node):
            raise ProgramError(f"{node} is no plain tensor")
        if node not in self._views:
            shape, strides = (
                tuple(map(self.size, read(node))) for read in (fake.shape, fake.strides)
            )
            if (source := self.source_of(node)) is None:
                path = dotted(node.meta.get("path", ""))
                found = self.value(_role(node), fake.dtype(node), shape, strides, path)
                self.nodes[found.value] = node
            else:
                whole, moved = self.view(source), self.size(fake.offset(node) - fake.offset(source))
                found = View(whole.value, whole.dtype, shape, strides, whole.offset + moved)
            self._views[node] = found
        return self._views[node]

    def result(self, node: Node) -> View:
        """For a node that a step computes. A program's result is laid out as torch would."""
        view = self.view(node)
        require(self.nodes[view.value] is node and fake.offset(node) == 0, "it is only a view")
        dense = view.permuted(fake.dimension_order(node)).merged(0, view.rank)
        require(dense and dense.is_dense_from(0), f"{node} has gaps between its elements")
        return view

    def source_of(self, node: Node) -> Node | None:
        """The tensor that `node` is a view of, unless the data decides where it starts."""
        source = viewed(node)
        is_known = source and self._sizes.from_inputs(fake.offset(node) - fake.offset(source))
        return source if is_known else None

    def operands(self, arguments: Any) -> Any:
        """A canonical node's arguments, with views and sizes in the place of nodes."""

        def operand(node: Node) -> Any:
            is_size = isinstance(example(node), torch.SymInt)
            return self.size(fake.expression(example(node))) if is_size else self.view(node)

        return map_arg(arguments, operand)


def _role(node: Node) -> Role:
    """Whether a step writes it is known only once the graph is partitioned."""
    return (
        "constant"
        if "constant" in node.meta
        else "weight"
        if node.meta.get("weight")
        else "scratch"
    )
