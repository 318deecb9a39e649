"""Writes a group of nodes as the steps of csrc/steps.h, and puts one call in their place."""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ..kernels.cpu.linear import NativeInt8
from ..kernels.cpu.native import NativeKernel, element_type, module
from ..kernels.cpu.program import Operands, Program
from ..passes import nodes
from ..passes.editing import emit
from ..passes.sizes import Sizes
from ..passes.values import dtype, equal, example, is_contiguous, is_tensor, shape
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


class _Writer:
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
        self.operands = Operands([dtype(output) for output in outputs])
        self.scratch_width = 0
        self._native = module()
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

    def step(self, node: Node, kernel: NativeKernel | None) -> Any:
        args: Any = node.args
        if node.target is nodes.fused_linear:
            assert isinstance(kernel, NativeInt8)
            step = self._linear(node, kernel, *args)
        elif node.target is nodes.attention:
            assert kernel is not None
            step = self._attention(node, kernel, *args[:3])
        elif node.target is nodes.norm:
            step = self._native.NormStep(
                self._rows(args[0]), self._norm(args[1]), shape(node)[-1], self._result(node)
            )
        elif node.target is nodes.rotary:
            step = self._native.RotaryStep(self._heads(args[0]), self._result(node))
        else:
            pages, scales, table, key, value, layer, past = args
            heads = self._heads(nodes.Heads(key)), self._heads(nodes.Heads(value))
            step = self._native.AppendStep(
                *heads, self._pages(pages, scales, table, layer), self.operands.integer(past)
            )
        for matrix in [x for x in self._scratch if self._last_reader.get(x, node) is node]:
            place, width = self._scratch.pop(matrix)
            self._free[width].append(place)
        return step

    def _result(self, node: Node) -> Any:
        width = self._tokens.width_of(node)
        assert width is not None
        if node in self._outputs:
            rows = self._native.Rows(self._outputs[node], False, element_type(dtype(node)), width)
        else:
            if not self._free[width]:
                self._free[width].append(self.scratch_width)
                self.scratch_width += -(-width // 16) * 16
            self._scratch[node] = place, _ = self._free[width].pop(), width
            rows = self._native.Rows(place, True, element_type(torch.float32), width)
        self._places[node] = rows
        return rows

    def _rows(self, node: Node | None) -> Any:
        if node is None:
            return None
        if (matrix := matrix_of(node, self._results)) is not None:
            return self._places[matrix]
        return self._native.Rows(
            self.operands.contiguous(node),
            False,
            element_type(dtype(node)),
            self._tokens.width_of(node),
        )

    def _vector(self, node: Node | None) -> Any:
        if node is None:
            return None
        guarded = node.op == "placeholder" and is_contiguous(node)
        place = self.operands.constant(node) if guarded else self.operands.contiguous(node)
        return self._native.Rows(place, False, element_type(dtype(node)), shape(node)[0])

    def _norm(self, norm: nodes.Norm | None) -> Any:
        if norm is None:
            return None
        return self._native.Norm(
            norm.centered,
            norm.epsilon,
            norm.weight_offset,
            self._vector(norm.weight),
            self._vector(norm.bias),
        )

    def _product(self, product: nodes.Product | None) -> Any:
        if product is None:
            return None
        return self._native.Product(
            self.operands.constant(product.weight), self._vector(product.bias)
        )

    def _linear(
        self,
        node: Node,
        kernel: NativeInt8,
        x: Node,
        norm: nodes.Norm | None,
        branches: list[nodes.Branch],
    ) -> Any:
        results = {index: self._result(result) for index, result in _results(node).items()}
        written = [
            self._native.Branch(
                self._product(branch.product),
                self._native.Activation[branch.activation or "none"],
                self._product(branch.gate),
                self._rows(branch.residual),
                results[index],
            )
            for index, branch in enumerate(branches)
            if index in results
        ]
        return self._native.LinearStep(
            self._rows(x), self._norm(norm), results.get(len(branches)), written, kernel.wide_peak
        )

    def _strided(self, node: Node | None) -> Any:
        return None if node is None else self.operands.heads(node, dtype(node))

    def _heads(self, heads: nodes.Heads) -> Any:
        if (columns := columns_in(heads.tensor, self._tokens, self._results)) is not None:
            source = self._native.Columns(
                self._places[columns.matrix], columns.offset, columns.head_stride
            )
        else:
            source = self._strided(heads.tensor)
        rotary = None
        if heads.cos is not None:
            rotary = self._native.Rotary(
                self._strided(heads.cos), self._strided(heads.sin), shape(heads.cos)[-1]
            )
        return self._native.Heads(source, shape(heads.tensor)[1], shape(heads.tensor)[3], rotary)

    def _pages(self, pages: Node, scales: Node | None, table: Node, layer: int) -> Any:
        _, layers, _, heads, page_size, head_size = shape(pages)
        places = [0 if x is None else self.operands.contiguous(x) for x in (pages, scales, table)]
        table_stride = self.operands.integer(self._sizes.node(shape(table)[1]))
        return self._native.Pages(
            *places,
            table_stride,
            element_type(dtype(pages)),
            layer,
            layers,
            heads,
            page_size,
            head_size,
        )

    def _attention(
        self, node: Node, kernel: NativeKernel, query: nodes.Heads, keys: Any, scores: nodes.Scores
    ) -> Any:
        if isinstance(keys, nodes.Pages):
            source, length = self._pages(*keys[:4]), keys.length
        else:
            source = self._native.DenseKeys(*map(self._heads, keys))
            length = self._sizes.node(shape(keys[0].tensor)[2])
        bias, keep = (
            self._strided(self._over_keys(mask, length)) for mask in (scores.bias, scores.keep)
        )
        causal = self._native.Causal["from_start" if scores.causal else "no"]
        masking = self._native.Masking(bias, keep, scores.fill, causal, scores.nan_if_empty)
        return self._native.AttentionStep(
            self._heads(query), source, self.operands.integer(length), masking,
            scores.scale, scores.soft_cap, kernel.format == "int8", self._result(node),
        )  # fmt: skip

    def _over_keys(self, mask: Node | None, length: Node | int) -> Node | None:
        """The kernel does not broadcast a mask along the keys."""
        if mask is None or (shape(mask) and not equal(shape(mask)[-1], 1)) or length == 1:
            return mask if mask is None or shape(mask) else emit(self._before, "unsqueeze", mask, 0)
        return emit(self._before, "expand", mask, *[-1] * (len(shape(mask)) - 1), length)
