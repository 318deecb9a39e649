"""A native program as a function of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_internals import address
from .native import element_type, module


class Operands:
    """Numbers a program's tensors and run-time integers while its steps are written.

    The outputs come first, then each input in the order that it was first asked for.
    """

    def __init__(self, output_dtypes: Sequence[torch.dtype]) -> None:
        self.output_dtypes = list(output_dtypes)
        self.inputs: list[Any] = []
        self.dense: list[int] = []
        self.strided: list[int] = []
        self.integers: list[Any] = []
        self._places: dict[tuple[int, str], int] = {}

    def _place(self, source: Any, role: str) -> int:
        if (id(source), role) not in self._places:
            self._places[id(source), role] = len(self.output_dtypes) + len(self.inputs)
            self.inputs.append(source)
        return self._places[id(source), role]

    def constant(self, source: Any) -> int:
        """A tensor that is known to be contiguous."""
        return self._place(source, "constant")

    def contiguous(self, source: Any) -> int:
        if (place := self._place(source, "dense")) not in self.dense:
            self.dense.append(place)
        return place

    def heads(self, source: Any, dtype: torch.dtype) -> Any:
        """A tensor that broadcasts to [sequences, heads, tokens, size], except along `size`."""
        if (place := self._place(source, "strided")) not in self.strided:
            self.strided.append(place)
            self.integers += [None] * 3
            self._places[place, "strides"] = len(self.integers) - 3
        return module().Strided(place, element_type(dtype), self._places[place, "strides"])

    def integer(self, source: Any) -> int:
        if source not in self.integers:
            self.integers.append(source)
        return self.integers.index(source)

    def stride_slots(self) -> list[tuple[int, int]]:
        return [(place, self._places[place, "strides"]) for place in self.strided]


class Program:
    def __init__(
        self, target: Any, steps: list[Any], scratch_width: int, operands: Operands
    ) -> None:
        self._run = target.run
        self._program = module().Program(steps, scratch_width)
        self._dtypes = operands.output_dtypes
        self._dense = operands.dense
        self._strided = operands.stride_slots()

    def run(
        self,
        sequences: int,
        length: int,
        shapes: Sequence[Sequence[int]],
        inputs: Sequence[Tensor],
        integers: Sequence[Any],
    ) -> list[Tensor]:
        outputs = [
            torch.empty(shape, dtype=dtype, device="cpu")
            for shape, dtype in zip(shapes, self._dtypes, strict=True)
        ]
        tensors, numbers = [*outputs, *inputs], list(integers)
        for place in self._dense:
            tensors[place] = tensors[place].contiguous()
        for place, slot in self._strided:
            tensors[place], numbers[slot : slot + 3] = _with_strides(tensors[place])
        self._run(
            self._program,
            list(map(address, tensors)),
            numbers,
            sequences,
            length,
            torch.get_num_threads(),
        )
        return outputs


def _with_strides(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Makes the last stride 1, and gives the three before it, 0 where the tensor broadcasts."""
    if tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    strides = [
        0 if size == 1 else stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor, [0, 0, 0, *strides][-4:-1]
