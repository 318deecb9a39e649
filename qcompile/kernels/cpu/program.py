"""A native program as a function of tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_internals.tensors import address
from .native import element_type, module

_CPU = torch.device("cpu")


class Operands:
    """Numbers a program's tensors and run-time integers while its steps are written.

    The outputs come first, then each input in the order that it was first asked for.
    """

    def __init__(self, output_dtypes: Sequence[torch.dtype]) -> None:
        self.output_dtypes = list(output_dtypes)
        self.inputs: list[Any] = []
        self.dense: list[int] = []
        self.strided: dict[int, int] = {}
        """For each strided tensor, the first of the integers that get its strides."""
        self.paged: dict[tuple[int, ...], int] = {}
        """For each cache's pages, scales and table, the first of the integers for their sizes."""
        self.integers: list[Any] = []
        self._places: dict[tuple[int, str], int] = {}

    def _place(self, source: Any, role: str) -> int:
        if (id(source), role) not in self._places:
            self._places[id(source), role] = len(self.output_dtypes) + len(self.inputs)
            self.inputs.append(source)
        return self._places[id(source), role]

    def constant(self, source: Any) -> int:
        """A tensor whose layout is known."""
        return self._place(source, "constant")

    def contiguous(self, source: Any) -> int:
        if (place := self._place(source, "dense")) not in self.dense:
            self.dense.append(place)
        return place

    def heads(self, source: Any, dtype: torch.dtype) -> Any:
        """A tensor that broadcasts to [sequences, heads, tokens, size], except along `size`."""
        if (place := self._place(source, "strided")) not in self.strided:
            self.strided[place] = self._reserve(3)
        return module().Strided(place, element_type(dtype), self.strided[place])

    def cache(self, pages: Any, scales: Any, table: Any, lengths: Any) -> tuple[int, ...]:
        """The first five fields of the native `Pages`."""
        scales = pages if scales is None else scales
        places = self.constant(pages), self.constant(scales), self.contiguous(table)
        if places not in self.paged:
            self.paged[places] = self._reserve(4)
        return *places, self.contiguous(lengths), self.paged[places]

    def integer(self, source: Any) -> int:
        if source not in self.integers:
            self.integers.append(source)
        return self.integers.index(source)

    def _reserve(self, count: int) -> int:
        self.integers += [None] * count
        return len(self.integers) - count


class Program:
    def __init__(
        self, target: Any, steps: list[Any], scratch_width: int, operands: Operands
    ) -> None:
        self._run = target.run
        self._program = module().Program(steps, scratch_width)
        self._dtypes = operands.output_dtypes
        self._dense = operands.dense
        self._strided = list(operands.strided.items())
        self._paged = list(operands.paged.items())

    def run(
        self,
        sequences: int,
        length: int,
        shapes: Sequence[Sequence[int]],
        inputs: Sequence[Tensor],
        integers: Sequence[Any],
    ) -> list[Tensor]:
        outputs = [
            torch.empty(shape, dtype=dtype, device=_CPU)
            for shape, dtype in zip(shapes, self._dtypes, strict=True)
        ]
        tensors, numbers = [*outputs, *inputs], list(integers)
        for place in self._dense:
            tensors[place] = tensors[place].contiguous()
        for place, slot in self._strided:
            tensors[place], numbers[slot : slot + 3] = _with_strides(tensors[place])
        for places, slot in self._paged:
            pages, scales, table = (tensors[place] for place in places)
            numbers[slot : slot + 4] = len(pages), pages.stride(0), scales.stride(0), table.shape[1]
        self.run_at(list(map(address, tensors)), numbers, sequences, length)
        return outputs

    def run_at(self, addresses: list[int], numbers: list[int], sequences: int, length: int) -> None:
        self._run(self._program, addresses, numbers, sequences, length, torch.get_num_threads())


def _with_strides(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Makes the last stride 1, and gives the three before it."""
    if (strides := tensor.stride())[-1] != 1:
        tensor = tensor.contiguous()
        strides = tensor.stride()
    return tensor, _outer_strides(tensor.shape, strides)


@functools.lru_cache(1024)
def _outer_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Zero where the tensor broadcasts."""
    steps = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0, 0, 0, *steps)[-4:-1]
