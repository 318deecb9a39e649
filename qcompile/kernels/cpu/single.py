"""Runs one step on real tensors, outside any graph. The caller has checked their shapes.

A call's tensors are swapped for slots, which leaves a key to the program that serves such calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...passes.graph.sites import Branch, Heads, Norm, Pages, Product, Scores
from .native import NativeKernel, element_type
from .program import Program
from .steps import StepWriter

Planned = Callable[[Sequence[Tensor]], list[Tensor]]
"""Runs a step on a call's tensors, or on any others of the same shapes and dtypes."""


class _Slot(NamedTuple):
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    """Only the sizes that a program is written for."""


class _Writer(StepWriter):
    program: Program

    def dtype(self, value: _Slot) -> torch.dtype:
        return value.dtype

    def shape(self, value: _Slot) -> tuple[int, ...]:
        return value.shape

    def output(self, place: int, width: int) -> Any:
        dtype = self.operands.output_dtypes[place]
        return self.native.Rows(place, False, element_type(dtype), width)

    def packed(self, value: _Slot) -> int:
        return self.operands.contiguous(value)

    def finish(self, kernel: NativeKernel, step: Any) -> "_Writer":
        self.program = Program(kernel.target, [step], 0, self.operands)
        return self

    def planned(
        self, tokens: Sequence[int], shapes: Sequence[Any], length: int = 0,
        masks: Sequence[_Slot] = (),
    ) -> Planned:  # fmt: skip
        """`masks` are those that broadcast along the keys, which the kernel does not do."""
        slots, integers = self.operands.inputs, [length] * len(self.operands.integers)
        positions, narrow = [slot.position for slot in slots], list(map(slots.index, masks))

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            inputs = [tensors[position] for position in positions]
            for place in narrow:
                inputs[place] = inputs[place].expand(*inputs[place].shape[:-1], length)
            return self.program.run(tokens[0], tokens[1], shapes, inputs, integers)

        return run


class Call:
    """Plans a step. `tensors` grows by those of its operands that it does not have yet."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = list(tensors)
        self._positions = {id(tensor): position for position, tensor in enumerate(tensors)}

    def fused_linear(
        self, kernel: Any, x: Tensor, norm: Norm | None, branches: Sequence[Branch],
        widths: Sequence[int],
    ) -> Planned:  # fmt: skip
        """As `passes.nodes.fused_linear`, with packed weights. `widths` are the results'."""
        if norm is not None:
            norm = norm._replace(weight=self._rows(norm.weight), bias=self._rows(norm.bias))
        slots = tuple(
            Branch(self._product(first), dtype, name, gate and self._product(gate), self._rows(add))
            for first, dtype, name, gate, add in branches
        )
        writer = _linear_writer(kernel, self._rows(x), norm, slots, tuple(widths))
        leading = x.shape[:-1]
        return writer.planned((leading.numel(), 1), [(*leading, width) for width in widths])

    def attention(
        self, kernel: NativeKernel, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype
    ) -> Planned:
        """As `passes.nodes.attention`."""
        batch, heads, tokens, _ = query.tensor.shape
        if isinstance(keys, Pages):
            length, size = keys.length, keys.pages.shape[-1]
            keys = Pages._make([*self._cache(*keys[:4]), keys.layer, None, keys.dtype])
        else:
            length, size = keys[1].tensor.shape[2:]
            keys = tuple(map(self._heads, keys))
        scores = scores._replace(bias=self._strided(scores.bias), keep=self._strided(scores.keep))
        writer = _attention_writer(kernel, self._heads(query), keys, scores, dtype, heads * size)
        masks = [
            mask
            for mask in (scores.bias, scores.keep)
            if mask is not None and self.tensors[mask.position].shape[-1:] != (length,)
        ]
        return writer.planned((batch, tokens), [(batch, tokens, heads, size)], length, masks)

    def append(self, kernel: NativeKernel, *arguments: Any) -> Planned:
        """As `torch.ops.qcompile.cache_append`."""
        *cache, layer, key, value = arguments
        slots = *self._cache(*cache), layer, self._head_rows(key), self._head_rows(value)
        return _append_writer(kernel, *slots).planned((key.shape[0], key.shape[2]), [])

    def _slot(self, tensor: Tensor, *shape: int) -> _Slot:
        if (position := self._positions.get(id(tensor))) is None:
            position = len(self.tensors)
            self.tensors.append(tensor)
        return _Slot(position, tensor.dtype, shape)

    def _strided(self, tensor: Tensor | None) -> _Slot | None:
        return None if tensor is None else self._slot(tensor)

    def _rows(self, tensor: Tensor | None) -> _Slot | None:
        return None if tensor is None else self._slot(tensor, tensor.shape[-1])

    def _head_rows(self, tensor: Tensor) -> _Slot:
        return self._slot(tensor, 0, tensor.shape[1], 0, tensor.shape[3])

    def _heads(self, heads: Heads) -> Heads:
        return Heads(self._head_rows(heads.tensor), self._rows(heads.cos), self._rows(heads.sin))

    def _product(self, product: Product) -> Product:
        return Product(self._slot(product.weight), self._rows(product.bias), product.dtype)

    def _cache(self, pages: Tensor, *rest: Tensor | None) -> tuple[_Slot | None, ...]:
        return self._slot(pages, 0, *pages.shape[1:]), *map(self._strided, rest)


def run(step: Callable[..., Planned], *arguments: Any) -> list[Tensor]:
    """Plans a step with one of `Call`'s methods, and runs it once."""
    call = Call()
    return step(call, *arguments)(call.tensors)


@functools.lru_cache(1024)
def product_program(kernel: Any, dtype: torch.dtype, outputs: int, inputs: int) -> Program:
    """A bare product. Its addresses are those of the result, the input and the packed weight."""
    product = Product(_Slot(1, torch.int8, ()), None, dtype)
    x, branch = _Slot(0, dtype, (inputs,)), Branch(product, dtype)
    return _linear_writer(kernel, x, None, (branch,), (outputs,)).program


@functools.lru_cache(1024)
def _linear_writer(
    kernel: Any, x: _Slot, norm: Norm | None, branches: tuple[Branch, ...], widths: tuple[int, ...]
) -> _Writer:
    dtypes = [branch.dtype for branch in branches] + ([] if norm is None else [norm.dtype])
    writer = _Writer(dtypes[: len(widths)])
    results = {place: writer.output(place, width) for place, width in enumerate(widths)}
    return writer.finish(kernel, writer.linear(kernel, x, norm, branches, results))


@functools.lru_cache(1024)
def _attention_writer(
    kernel: NativeKernel, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype, width: int
) -> _Writer:
    writer = _Writer([dtype])
    step = writer.attention(kernel.format, query, keys, "length", scores, writer.output(0, width))
    return writer.finish(kernel, step)


@functools.lru_cache(1024)
def _append_writer(kernel: NativeKernel, *slots: Any) -> _Writer:
    writer = _Writer([])
    return writer.finish(kernel, writer.append(*slots))
