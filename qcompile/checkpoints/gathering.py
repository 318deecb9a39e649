"""Takes quantized matrices through transformers' conversions without touching their values.

A conversion may stack experts, join a gate with its layer, or reorder rows. It runs on narrow
probes, whose entries number the rows. If whole rows come out, they say where each row goes.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import packing, rows
from ..formats.format import Layout, Quantized
from ..kernels.cpu.linear import allocate_packed
from ..weights.slots import Slot
from .reader import Reader

_PROBE_WIDTH = 6
"""Enough for a conversion that interleaves columns to show."""


class Bits(NamedTuple):
    packed: Tensor
    layout: Layout


class MixedFormats(Exception):
    """Matrices that must become one weight differ in their formats."""


def pack(matrices: Iterator[Quantized], count: int | None) -> Bits:
    """One matrix, or a stack of `count`, in memory of its own."""
    bits, stack = None, [] if count is None else [count]
    for index, matrix in enumerate(matrices):
        if count is not None and matrix.format.ordered:
            # Each expert's bytes hold its own order, and experts share no rounded input.
            matrix = matrix._replace(
                format=dataclasses.replace(matrix.format, channels="ordered_each")
            )
        layout = Layout(matrix.format, len(matrix.codes), matrix.in_features)
        bits = bits or Bits(allocate_packed(layout, *stack), layout)
        if layout != bits.layout:
            raise MixedFormats(f"{bits.layout.format} and {layout.format}")
        packing.pack_into(bits.packed if count is None else bits.packed[index], matrix)
    assert bits is not None
    return bits


def read_directly(reader: Reader, key: str, slot: Slot) -> Bits:
    count = slot.shape[0] if slot.kind == "stack" else None
    experts = [None] if count is None else range(count)
    return pack((reader.matrix(key, slot.shape, e, slot.is_transposed) for e in experts), count)


def read_converted(
    reader: Reader, keys: list[str], convert: Callable[[Any], Any], slots: Mapping[str, Slot]
) -> dict[str, Bits] | None:
    """By the names of the parameters. None if the conversion does more than move rows."""
    for is_transposed in (False, True):
        shapes = {key: reader.shape(key, is_transposed) for key in keys}
        if (numbers := _row_numbers(shapes, is_transposed, convert, slots)) is not None:
            sources = _Sources(reader, shapes, is_transposed)
            return {name: sources.gather(x, slots[name].shape[-1]) for name, x in numbers.items()}
    return None


def _row_numbers(
    shapes: Mapping[str, tuple[int, ...]], is_transposed: bool, convert: Callable[[Any], Any],
    slots: Mapping[str, Slot],
) -> dict[str, Tensor] | None:  # fmt: skip
    """For each row of each parameter, its number among the rows of all the sources."""
    sizes = [math.prod(shape[:-1]) * _PROBE_WIDTH for shape in shapes.values()]
    entries = torch.arange(sum(sizes), dtype=torch.int32).split(sizes)
    probes = {key: x.view(*shapes[key][:-1], -1) for key, x in zip(shapes, entries, strict=True)}
    try:
        results = convert({key: x.mT if is_transposed else x for key, x in probes.items()})
    except (RuntimeError, ValueError, IndexError):  # It needs the rows' true width.
        return None
    numbers = {}
    for name, result in results.items():
        if name not in slots or result.dim() != len(slots[name].shape):
            return None
        result = slots[name].oriented(result)
        firsts = result[..., :1] // _PROBE_WIDTH
        whole_rows = firsts * _PROBE_WIDTH + torch.arange(_PROBE_WIDTH, dtype=torch.int32)
        if result.shape[:-1] != slots[name].shape[:-1] or not torch.equal(result, whole_rows):
            return None
        numbers[name] = firsts[..., 0].long()
    return numbers


class _Sources:
    """The matrices of some keys, with their rows numbered end to end."""

    def __init__(
        self, reader: Reader, shapes: Mapping[str, tuple[int, ...]], is_transposed: bool
    ) -> None:
        self._reader, self._shapes, self._is_transposed = reader, shapes, is_transposed
        self._matrices = [
            (key, expert)
            for key, shape in shapes.items()
            for expert in (range(shape[0]) if len(shape) == 3 else [None])
        ]
        heights = (shapes[key][-2] for key, _ in self._matrices)
        self._starts = torch.tensor([0, *itertools.accumulate(heights)])

    def gather(self, numbers: Tensor, inputs: int) -> Bits:
        matrices = (self._matrix(x, inputs) for x in numbers.view(-1, numbers.shape[-1]))
        return pack(matrices, len(numbers) if numbers.dim() == 2 else None)

    def _matrix(self, numbers: Tensor, inputs: int) -> Quantized:
        owners = torch.bucketize(numbers, self._starts, right=True) - 1
        used, places = owners.unique(return_inverse=True)
        parts = [self._read(index, inputs) for index in used.tolist()]
        if len(formats := dict.fromkeys(part.format for part in parts)) > 1:
            raise MixedFormats(" and ".join(map(str, formats)))
        firsts = torch.tensor([0, *itertools.accumulate(len(part.codes) for part in parts)])
        whole = rows.join(parts, int(firsts[-1]))
        chosen = numbers - self._starts[owners] + firsts[places]
        is_whole = torch.equal(chosen, torch.arange(len(whole.codes)))
        return whole if is_whole else rows.select(whole, chosen)

    def _read(self, index: int, inputs: int) -> Quantized:
        key, expert = self._matrices[index]
        shape = *self._shapes[key][:-1], inputs
        return self._reader.matrix(key, shape, expert, self._is_transposed)
