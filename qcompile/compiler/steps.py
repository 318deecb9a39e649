"""Writes a group of nodes as native steps, and puts one call in their place."""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ..kernels.cpu.native import NativeKernel, element_type
from ..kernels.cpu.program import Program
from ..kernels.cpu.steps import StepWriter
from ..kernels.quantized import QuantizedKernel
from ..passes.graph import nodes
from ..passes.graph.editing import emit
from ..passes.graph.sizes import Sizes
from ..passes.graph.values import dtype, equal, example, is_contiguous, is_tensor, shape
from .layouts import Tokens, columns_in, matrix_of, outside_inputs


def build_program(
    members: list[Node],
    waiting: list[Node],
    tokens: Tokens,
    kernels: Mapping[Node, NativeKernel],
    kernel: NativeKernel,
    sizes: Sizes,
    before: Node,
) -> None:
    graph = before.graph
    results = {result: member for member in members for result in _results(member).values()}
    # A waiting node that only members read is a view that they take in place.
    inside = {*members, *results}
    for node in reversed(waiting):
        if all(user in inside for user in node.users):
            inside.add(node)
    outputs = [result for result in results if not all(user in inside for user in result.users)]

    writer = _Writer(members, outputs, results, tokens, sizes, before)
    steps = [writer.step(member, kernels.get(member)) for member in members]
    program = Program(kernel.target, steps, writer.scratch_width, writer.operands)
    shapes = [[sizes.node(size) for size in shape(output)] for output in outputs]
    counts = sizes.node(tokens.sequences), sizes.node(1 if tokens.length is None else tokens.length)
    values = [example(output) for output in outputs]
    call = emit(
        before,
        program.run,
        *counts,
        shapes,
        writer.operands.inputs,
        writer.operands.integers,
        value=values,
    )

    for index, output in enumerate(outputs):
        output.replace_all_uses_with(
            emit(before, operator.getitem, call, index, value=values[index])
        )
    for node in waiting:
        if node not in inside:
            before.prepend(node)
    for node in sorted(inside, reverse=True):
        graph.erase_node(node)


def _results(member: Node) -> dict[int, Node]:
    if member.target is nodes.fused_linear:
        return {user.args[1]: user for user in member.users}  # type: ignore[misc]
    return {0: member} if is_tensor(member) else {}


class _Writer(StepWriter):
    """Gives each result a place: an output tensor, or scratch, reused after its last read."""

    def __init__(
        self,
        members: list[Node],
        outputs: list[Node],
        results: Mapping[Node, Node],
        tokens: Tokens,
        sizes: Sizes,
        before: Node,
    ) -> None:
        super().__init__([dtype(output) for output in outputs])
        self.scratch_width = 0
        self._outputs = {output: place for place, output in enumerate(outputs)}
        self._results = results
        self._tokens = tokens
        self._sizes = sizes
        self._before = before
        self._places: dict[Node, Any] = {}
        self._scratch: dict[Node, tuple[int, int]] = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        self._last_reader = {
            matrix: member for member in members for matrix in self._matrices_read(member)
        }

    def _matrices_read(self, member: Node) -> list[Node]:
        inside = set(member.all_input_nodes) - outside_inputs(member, self._tokens, self._results)
        found = []
        for node in inside:
            while node not in self._results:
                node = node.all_input_nodes[0]
            found.append(node)
        return found

    def dtype(self, value: Node) -> torch.dtype:
        return dtype(value)

    def shape(self, value: Node) -> tuple[Any, ...]:
        return shape(value)

    def step(self, node: Node, kernel: NativeKernel | None) -> Any:
        args: Any = node.args
        if node.target is nodes.fused_linear:
            assert isinstance(kernel, QuantizedKernel)
            results = {index: self._result(result) for index, result in _results(node).items()}
            step = self.linear(kernel, args[0], args[1], args[2], results)
        elif node.target is nodes.attention:
            assert kernel is not None
            step = self._attention(node, kernel, *args[:3])
        elif node.target is nodes.norm:
            step = self.native.NormStep(
                self.rows(args[0]), self.norm(args[1]), shape(node)[-1], self._result(node)
            )
        elif node.target is nodes.rotary:
            step = self.native.RotaryStep(self.heads(args[0]), self._result(node))
        else:
            step = self.append(*args)
        for matrix in [x for x in self._scratch if self._last_reader.get(x, node) is node]:
            place, width = self._scratch.pop(matrix)
            self._free[width].append(place)
        return step

    def _result(self, node: Node) -> Any:
        width = self._tokens.width_of(node)
        assert width is not None
        if node in self._outputs:
            rows = self.native.Rows(self._outputs[node], False, element_type(dtype(node)), width)
        else:
            if not self._free[width]:
                self._free[width].append(self.scratch_width)
                self.scratch_width += -(-width // 16) * 16
            self._scratch[node] = place, _ = self._free[width].pop(), width
            rows = self.native.Rows(place, True, element_type(torch.float32), width)
        self._places[node] = rows
        return rows

    def rows(self, value: Node) -> Any:
        if (matrix := matrix_of(value, self._results)) is not None:
            return self._places[matrix]
        return self.outside(value, self._tokens.width_of(value))

    def vector(self, value: Node) -> Any:
        if value.op != "placeholder" or not is_contiguous(value):
            return super().vector(value)
        # Dynamo guards an input's strides, which saves a check of each bias in each call.
        place = self.operands.constant(value)
        return self.native.Rows(place, False, element_type(dtype(value)), shape(value)[0])

    def head_source(self, value: Node) -> Any:
        if (columns := columns_in(value, self._tokens, self._results)) is None:
            return self.strided(value)
        return self.native.Columns(self._places[columns.matrix], *columns[1:])

    def _attention(
        self, node: Node, kernel: NativeKernel, query: nodes.Heads, keys: Any, scores: nodes.Scores
    ) -> Any:
        paged = isinstance(keys, nodes.Pages)
        length = keys.length if paged else self._sizes.node(shape(keys[0].tensor)[2])
        bias, keep = (self._over_keys(mask, length) for mask in (scores.bias, scores.keep))
        scores = scores._replace(bias=bias, keep=keep)
        return self.attention(kernel.format, query, keys, length, scores, self._result(node))

    def _over_keys(self, mask: Node | None, length: Node | int) -> Node | None:
        """The kernel does not broadcast a mask along the keys."""
        if mask is None or (shape(mask) and not equal(shape(mask)[-1], 1)) or length == 1:
            return mask if mask is None or shape(mask) else emit(self._before, "unsqueeze", mask, 0)
        return emit(self._before, "expand", mask, *[-1] * (len(shape(mask)) - 1), length)
