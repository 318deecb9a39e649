"""Runs one step on real tensors, outside any graph. The caller has checked their shapes.

A call's tensors are swapped for slots, which leaves a key to the program that serves such calls.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...passes.sites import Branch, Heads, Norm, Pages, Product, Scores
from .native import NativeKernel, element_type
from .program import Program
from .steps import StepWriter


class _Slot(NamedTuple):
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    """Only the sizes that a program is written for."""


class _Call:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def slot(self, tensor: Tensor, *shape: int) -> _Slot:
        self.tensors.append(tensor)
        return _Slot(len(self.tensors) - 1, tensor.dtype, shape)

    def opaque(self, tensor: Tensor | None) -> _Slot | None:
        return None if tensor is None else self.slot(tensor)

    def rows(self, tensor: Tensor | None) -> _Slot | None:
        return None if tensor is None else self.slot(tensor, tensor.shape[-1])

    def head_rows(self, tensor: Tensor) -> _Slot:
        return self.slot(tensor, 0, tensor.shape[1], 0, tensor.shape[3])

    def heads(self, heads: Heads) -> Heads:
        return Heads(self.head_rows(heads.tensor), self.rows(heads.cos), self.rows(heads.sin))

    def product(self, product: Product) -> Product:
        return Product(self.slot(product.weight), self.rows(product.bias), product.dtype)

    def cache(self, pages: Tensor, *rest: Tensor | None) -> tuple[_Slot | None, ...]:
        return self.slot(pages, 0, *pages.shape[1:]), *map(self.opaque, rest)

    def run(
        self, writer: "_Writer", tokens: Sequence[int], shapes: Sequence[Any], length: int = 0
    ) -> list[Tensor]:
        inputs = [self.tensors[slot.position] for slot in writer.operands.inputs]
        integers = [length] * len(writer.operands.integers)
        return writer.program.run(tokens[0], tokens[1], shapes, inputs, integers)


class _Writer(StepWriter):
    program: Program

    def dtype(self, value: _Slot) -> torch.dtype:
        return value.dtype

    def shape(self, value: _Slot) -> tuple[int, ...]:
        return value.shape

    def output(self, place: int, width: int) -> Any:
        dtype = self.operands.output_dtypes[place]
        return self.native.Rows(place, False, element_type(dtype), width)

    def finish(self, kernel: NativeKernel, step: Any) -> "_Writer":
        self.program = Program(kernel.target, [step], 0, self.operands)
        return self


def fused_linear(
    kernel: Any, x: Tensor, norm: Norm | None, branches: Sequence[Branch], widths: Sequence[int]
) -> list[Tensor]:
    """As `passes.nodes.fused_linear`, with packed weights. `widths` are those of the results."""
    call = _Call()
    if norm is not None:
        norm = norm._replace(weight=call.rows(norm.weight), bias=call.rows(norm.bias))
    slots = tuple(
        Branch(
            call.product(product), dtype, activation, gate and call.product(gate), call.rows(add)
        )
        for product, dtype, activation, gate, add in branches
    )
    writer = _linear_writer(kernel, call.rows(x), norm, slots, tuple(widths))
    leading = x.shape[:-1]
    return call.run(writer, (leading.numel(), 1), [(*leading, width) for width in widths])


@functools.lru_cache(1024)
def _linear_writer(
    kernel: Any, x: _Slot, norm: Norm | None, branches: tuple[Branch, ...], widths: tuple[int, ...]
) -> _Writer:
    dtypes = [branch.dtype for branch in branches] + ([] if norm is None else [norm.dtype])
    writer = _Writer(dtypes[: len(widths)])
    results = {place: writer.output(place, width) for place, width in enumerate(widths)}
    return writer.finish(kernel, writer.linear(kernel, x, norm, branches, results))


def attention(
    kernel: NativeKernel, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype
) -> Tensor:
    """As `passes.nodes.attention`."""
    call = _Call()
    batch, heads, tokens, _ = query.tensor.shape
    if isinstance(keys, Pages):
        length, size = keys.length, keys.pages.shape[-1]
        keys = Pages._make([*call.cache(*keys[:4]), keys.layer, None, keys.dtype])
    else:
        length, size = keys[1].tensor.shape[2:]
        keys = tuple(map(call.heads, keys))
    bias, keep = (
        None if mask is None else call.slot(mask.expand(*mask.shape[:-1], length))
        for mask in (scores.bias, scores.keep)
    )
    scores = scores._replace(bias=bias, keep=keep)
    writer = _attention_writer(kernel, call.heads(query), keys, scores, dtype, heads * size)
    return call.run(writer, (batch, tokens), [(batch, tokens, heads, size)], length)[0]


@functools.lru_cache(1024)
def _attention_writer(
    kernel: NativeKernel, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype, width: int
) -> _Writer:
    writer = _Writer([dtype])
    step = writer.attention(kernel.format, query, keys, "length", scores, writer.output(0, width))
    return writer.finish(kernel, step)


def append(kernel: NativeKernel, *arguments: Any) -> None:
    """As `torch.ops.qcompile.cache_append`."""
    *cache, layer, key, value = arguments
    call = _Call()
    slots = *call.cache(*cache), layer, call.head_rows(key), call.head_rows(value)
    call.run(_append_writer(kernel, *slots), (key.shape[0], key.shape[2]), [])


@functools.lru_cache(1024)
def _append_writer(kernel: NativeKernel, *slots: Any) -> _Writer:
    writer = _Writer([])
    return writer.finish(kernel, writer.append(*slots))
