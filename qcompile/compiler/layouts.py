"""How a native step reads a tensor: in place within a program's own matrix, or from outside."""

import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ..passes.graph import nodes
from ..passes.graph.spellings import call, viewed
from ..passes.graph.values import (
    Size,
    equal,
    example,
    has_strides,
    is_contiguous,
    is_float,
    is_tensor,
    offset,
    shape,
    strides,
)


class Tokens(NamedTuple):
    """A program's rows. Until a step needs sequences, each token is one."""

    sequences: Size
    length: Size | None = None

    @property
    def count(self) -> Size:
        return self.sequences * (1 if self.length is None else self.length)

    def join(self, other: "Tokens") -> "Tokens | None":
        if not equal(self.count, other.count):
            return None
        if self.length is None or other.length is None:
            return other if self.length is None else self
        return self if equal(self.length, other.length) else None

    def width_of(self, node: Node) -> int | None:
        """How many of a tensor's elements belong to each token, if that is fixed."""
        sizes = shape(node)
        for dim in range(len(sizes)):
            if equal(math.prod(sizes[:dim]), self.count):
                width = math.prod(sizes[dim:])
                return width if isinstance(width, int) else None
        return None


class Columns(NamedTuple):
    matrix: Node
    offset: int
    head_stride: int


def tokens_of(node: Node, has_native_kernel: bool, current: Tokens | None) -> Tokens | None:
    """The rows that a node works on, or None if it is no native step."""
    if has_native_kernel and node.target is nodes.fused_linear:
        return Tokens(math.prod(shape(node.all_input_nodes[0])[:-1]))
    if node.target is nodes.norm and example(node).is_cpu:
        # A norm over each head has several runs to a token.
        return (
            current if current and current.width_of(node) else Tokens(math.prod(shape(node)[:-1]))
        )
    if node.target is nodes.rotary or (has_native_kernel and node.target is nodes.attention):
        fixed = example(node).is_cpu and all(isinstance(size, int) for size in shape(node)[2:])
        return Tokens(*shape(node)[:2]) if fixed else None
    if call(node).name == "cache_append" and is_float(key := node.args[5]) and example(key).is_cpu:
        return Tokens(shape(key)[0], shape(key)[2])
    return None


def matrix_of(node: Node, results: Container[Node]) -> Node | None:
    """The result that has the same elements as `node` in the same order."""
    while node not in results:
        name, args = call(node)
        if name in ("reshape", "copy"):
            node = args[0]
        elif (
            (source := _unpermuted(node)) is not node
            and is_contiguous(node)
            and is_contiguous(source)
        ):
            node = source
        else:
            return None
    return node


def _unpermuted(node: Node) -> Node:
    while call(node).name == "transpose" and (source := viewed(node)) is not None:
        node = source
    return node


def columns_in(heads: Node, tokens: Tokens, results: Container[Node]) -> Columns | None:
    """Where a [batch, heads, tokens, size] view lies within one of the results."""
    base: Node | None = heads
    while base is not None and not (is_contiguous(base) and matrix_of(base, results)):
        base = viewed(base)
    matrix = None if base is None else matrix_of(base, results)
    width = None if matrix is None else tokens.width_of(matrix)
    if base is None or matrix is None or width is None:
        return None
    batch, count, length, size = shape(heads)
    first, head_stride = offset(heads) - offset(base), 0 if count == 1 else strides(heads)[1]
    if not (equal(batch, tokens.sequences) and equal(length, tokens.length)):
        return None
    if not all(isinstance(n, int) for n in (first, head_stride, count, size)):
        return None
    fits = first + (count - 1) * head_stride + size <= width
    regular = has_strides(heads, (length * width, head_stride, width, 1))
    return Columns(matrix, first, head_stride) if fits and regular else None


def _reads(node: Node) -> tuple[list[Any], list[Any]]:
    """The tensors that a step reads as rows, and those that it reads as heads."""
    args: Any = node.args
    if node.target is nodes.fused_linear:
        return [args[0], *(branch.residual for branch in args[2])], []
    if node.target is nodes.norm:
        return [args[0]], []
    if node.target is nodes.rotary:
        return [], [args[0].tensor]
    if node.target is nodes.attention:
        keys = [] if isinstance(args[1], nodes.Pages) else args[1]
        return [], [heads.tensor for heads in (args[0], *keys)]
    return [], list(args[5:])


def outside_inputs(node: Node, tokens: Tokens, results: Container[Node]) -> set[Node]:
    """The inputs of a step that it cannot read from within its program."""
    rows, heads = _reads(node)
    inside = [x for x in filter(is_tensor, rows) if matrix_of(x, results)]
    inside += [x for x in heads if columns_in(x, tokens, results)]
    uses = list(_leaves(node.args))
    return {x for x in node.all_input_nodes if uses.count(x) > inside.count(x)}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Node):
        yield value
