"""`torch.ops.qcompile.program`: a stored program in one call, on any CPU."""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...kernels.registry import provider_for
from ...program.checking import Checked
from ...program.program import Program
from ...program.provider import REFERENCE, Bound, Provider, allocator, sizes_of
from ...program.records import from_plain, to_plain
from ...program.values import ProgramError, Value, require
from ...torch_internals.tensors import address
from .library import expect, operator

VERSION = 2
_ALIGNMENT = 64


@dataclass(frozen=True)
class StoredProgram:
    """The operator's last argument, as JSON. Exported programs hold it, so a field never changes.

    All constants lie in one tensor of bytes, so a call's Python does not grow with their count.
    """

    version: int
    offsets: tuple[int, ...]
    """Where each constant starts."""
    program: Program


def describe(program: Program, offsets: Sequence[int]) -> str:
    """`offsets` are those of the weights and then of the constants. All become constants."""
    starts = dict(zip(program.numbers("weight", "constant"), offsets, strict=True))
    values = (
        replace(v, role="constant") if n in starts else v for n, v in enumerate(program.values)
    )
    frozen = Program(program.symbols, tuple(values), program.body)
    stored = StoredProgram(VERSION, tuple(starts[number] for number in sorted(starts)), frozen)
    return json.dumps(to_plain(stored), separators=(",", ":"))


class Constants:
    """Gathers tensors into one of bytes, each once."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._parts: list[Tensor] = []
        self._kept: list[Tensor] = []
        self._size = 0

    def offset_of(self, tensor: Tensor, value: Value) -> int:
        if id(tensor) not in self._offsets:
            part = tensor.detach().as_strided(sizes_of([value.extent], ()), [1]).view(torch.uint8)
            padding = part.new_zeros(-len(part) % _ALIGNMENT)
            self._offsets[id(tensor)] = self._size
            self._parts += part, padding
            self._kept.append(tensor)
            self._size += len(part) + len(padding)
        return self._offsets[id(tensor)]

    def joined(self, device: torch.device) -> Tensor:
        """A copy, so that training the model further leaves the program as it was."""
        return torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *self._parts])


class _Opened:
    def __init__(self, description: str) -> None:
        try:
            plain = json.loads(description)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ProgramError(f"a program must be JSON: {error}") from None
        version = plain.get("version") if isinstance(plain, dict) else None
        require(version == VERSION, f"a program of version {version} needs a newer qcompile")
        stored = from_plain(plain, StoredProgram)
        self.program, self.offsets = stored.program, stored.offsets
        self.checked = Checked(self.program)
        self.inputs, self.outputs, self.constants = map(
            self.program.having, ("input", "output", "constant")
        )
        require(not self.program.having("weight"), "a stored program has constants for weights")
        require(len(self.offsets) == len(self.constants), "each constant needs one offset")
        self._bound: Any = WeakIdKeyDictionary()

    def check_inputs(
        self, inputs: Sequence[Tensor], sizes: Sequence[Any], device: torch.device
    ) -> None:
        counts = len(self.inputs), self.program.symbols
        require((len(inputs), len(sizes)) == counts, f"the program takes {counts} inputs and sizes")
        for tensor, value in zip(inputs, self.inputs, strict=True):
            expect("an input", tensor, sizes_of(value.shape, sizes), device, [value.dtype])

    def bind(self, provider: Provider, constants: Tensor) -> Bound:
        """Once for each tensor of constants, and forgotten with it."""
        bound = self._bound.setdefault(constants, {})
        place = address(constants), constants.shape
        if provider not in bound or bound[provider][0] != place:
            expect("the constants", constants, [None], constants.device, [torch.uint8])
            parts = itertools.starmap(
                functools.partial(_part, constants.detach()),
                zip(self.offsets, self.constants, strict=True),
            )
            bound[provider] = place, provider.load(self.program)(list(parts))
        run: Bound = bound[provider][1]
        return run


def _part(constants: Tensor, offset: int, value: Value) -> Tensor:
    require(
        all(type(n) is int for n in (*value.shape, *value.strides)), "a constant has fixed sizes"
    )
    (size,) = sizes_of([value.extent * value.dtype.itemsize], ())
    fits = (
        constants.is_contiguous()
        and offset % _ALIGNMENT == 0
        and 0 <= offset <= len(constants) - size
    )
    require(fits, f"the constants lack the {size} bytes of {value.path or 'a value'} at {offset}")
    part = constants[offset : offset + size].view(value.dtype)
    return part.as_strided(sizes_of(value.shape, ()), sizes_of(value.strides, ()))


_open = functools.lru_cache(256)(_Opened)


def _fake(
    constants: Tensor, inputs: list[Tensor], sizes: list[Any], description: str
) -> list[Tensor]:
    opened = _open(description)
    opened.check_inputs(inputs, sizes, constants.device)
    return [allocator(value, sizes, constants.device)() for value in opened.outputs]


@operator(
    "program(Tensor constants, Tensor[] inputs, SymInt[] sizes, str description) -> Tensor[]", _fake
)
def _run(
    constants: Tensor, inputs: list[Tensor], sizes: list[int], description: str
) -> list[Tensor]:
    opened = _open(description)
    opened.check_inputs(inputs, sizes, constants.device)
    has_elements = opened.checked.check_sizes(tuple(sizes))
    provider = provider_for(constants.device) if has_elements else REFERENCE
    return opened.bind(provider, constants)(sizes, inputs, ())
