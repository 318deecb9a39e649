"""What it takes to run programs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .program import Program
from .records import rebuild, views
from .sizes import Polynomial, Size, evaluate
from .values import Value, View

Bound = Callable[[Sequence[int], Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
"""Takes the symbols, the inputs and the weights, and gives the outputs.

An input may have any strides. A weight or a constant has those of its value.
"""

Loaded = Callable[[Sequence[Tensor]], Bound]
"""Takes the constants, which the result keeps alive."""


class Provider(Protocol):
    """Takes a whole run of steps, and so is free to schedule and fuse them."""

    def load(self, program: Program) -> Loaded: ...

    def __hash__(self) -> int: ...


def sizes_of(sizes: Sequence[Size], symbols: Sequence[int]) -> list[int]:
    return [size if type(size) is int else evaluate(size, symbols) for size in sizes]


def allocator(value: Value, symbols: Sequence[int], device: torch.device) -> Callable[[], Tensor]:
    shape, strides = sizes_of(value.shape, symbols), sizes_of(value.strides, symbols)
    return functools.partial(torch.empty_strided, shape, strides, dtype=value.dtype, device=device)


def laid_out(tensor: Tensor, value: Value, symbols: Sequence[int]) -> Tensor:
    """The tensor itself if it has its value's strides, and else a copy that does."""
    strides = zip(tensor.shape, tensor.stride(), sizes_of(value.strides, symbols), strict=True)
    if all(size == 1 or found == wanted for size, found, wanted in strides):
        return tensor
    return allocator(value, symbols, tensor.device)().copy_(tensor)


class Reference:
    """Runs each step's reference, on any device."""

    def load(self, program: Program) -> Loaded:
        return lambda constants: lambda *arguments: self._run(program, *arguments, constants)

    def _run(self, program: Program, *arguments: Any) -> list[Tensor]:
        symbols, *groups = arguments
        given = [tensor for group in groups for tensor in group]
        numbers = program.numbers("input", "weight", "constant")
        tensors = {
            number: laid_out(tensor, program.values[number], symbols)
            for number, tensor in zip(numbers, given, strict=True)
        }
        device = given[0].device if given else torch.device("cpu")

        def fill(record: Any) -> Any:
            if not isinstance(record, View):
                fields = vars(record).items()
                sizes = {k: evaluate(v, symbols) for k, v in fields if isinstance(v, Polynomial)}
                return type(record)(**vars(record) | sizes)
            if record.value not in tensors:
                tensors[record.value] = allocator(program.values[record.value], symbols, device)()
            whole, value = tensors[record.value], program.values[record.value]
            # A packed constant may end early, where its header says that nothing more follows.
            if (record.shape, record.strides, record.offset) == (value.shape, value.strides, 0):
                return whole
            shape, strides = sizes_of(record.shape, symbols), sizes_of(record.strides, symbols)
            start = int(whole.storage_offset()) + evaluate(record.offset, symbols)
            return whole.as_strided(shape, strides, start)

        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for step in program.steps:
                filled = rebuild(step, fill)
                results = [view for view, use in views(step) if use == "result"]
                if not results or any(fill(view).numel() for view in results):
                    filled.compute()
        return [tensors[number] for number in program.numbers("output")]


REFERENCE = Reference()
