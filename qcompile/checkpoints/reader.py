"""What the readers of all formats share."""

import copy
import hashlib
import math
import re
import sys
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.format import FACTOR_WIDTH, SCALE_DTYPES, Format, Quantized
from ..formats.nibbles import split_nibbles
from ..formats.rotation import pad
from ..formats.rounding import dequantize
from ..formats.table import code_type_named
from .folder import CheckpointError
from .tensors import OneMatrix, Tensors

INT32 = (torch.int32,)
POWERS_OF_TWO = torch.tensor(
    [*(2.0**exponent for exponent in range(-127, 128)), math.nan],
    dtype=torch.bfloat16,
    device="cpu",
)
"""By an e8m0 byte. bfloat16 holds them all."""
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)


class Reader:
    """Turns the tensors of one quantized layer into a weight with exactly their values.

    A subclass checks the settings when it is made, and gives `read`. A weight's key is the name
    that it would have in float, and its layer is that without `.weight`.
    """

    markers: ClassVar[dict[str, str]] = {}
    """The ends of the names that show a quantized weight, and what its key ends in instead."""
    unused: ClassVar[tuple[str, ...]] = ()
    """The ends of the names that describe how another engine rounds activations or its cache."""
    settings_file: ClassVar[str | None] = None
    """Where older tools wrote the settings that are now in `config.json`."""
    keeps_orientation: ClassVar[bool] = False
    """Whether codes lie as the float weight would, also where that is transposed."""
    has_powers: ClassVar[bool] = False
    """Whether scales may be bytes that hold an exponent."""

    tensors: Tensors

    def __init__(self, settings: dict[str, Any], source: Path) -> None:
        self.settings, self.source = unquoted(settings), source

    def on(self, tensors: Tensors) -> "Reader":
        bound = copy.copy(self)
        bound.tensors = tensors
        return bound

    @property
    def default_options(self) -> dict[str, Any]:
        return {"weight_dtype": "float"}

    def weights(self) -> list[str]:
        """The keys of the quantized weights."""
        ends = self.markers.items()
        names = self.tensors.files
        found = (n.removesuffix(end) + key for n in names for end, key in ends if n.endswith(end))
        return list(dict.fromkeys(found))

    def features(self, layer: str) -> tuple[int, ...]:
        """Any experts, then the output and input channels, as far as the tensors tell them."""
        return tuple(self.tensors.shape(f"{layer}.weight"))

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        """One matrix. Of stacked tensors, `self.tensors` shows one expert's part."""
        raise NotImplementedError

    def shape(self, key: str, is_transposed: bool) -> tuple[int, ...]:
        """`is_transposed` says whether the float weight would be."""
        shape = self.features(key.removesuffix(".weight"))
        if len(shape) not in (2, 3) or min(shape) < 1:
            self.tensors.fail(key, f"has shape {list(shape)}; only matrices are supported")
        is_swapped = is_transposed and self.keeps_orientation
        return (*shape[:-2], shape[-1], shape[-2]) if is_swapped else shape

    def matrix(
        self, key: str, shape: tuple[int, ...], expert: int | None, is_transposed: bool
    ) -> Quantized:
        part = OneMatrix(self.tensors, expert, shape[0], is_transposed and self.keeps_orientation)
        return self.on(part).read(key.removesuffix(".weight"), *shape[-2:])

    def values(self, key: str) -> Tensor:
        """In float32."""
        shape = self.shape(key, False)
        experts = range(shape[0]) if len(shape) == 3 else [None]
        matrices = [dequantize(self.matrix(key, shape, expert, False)) for expert in experts]
        return torch.stack(matrices).view(shape)

    def discard(self, keys: list[str]) -> str:
        """Leaves some weights unread. Returns the name of one of their tensors."""
        layers = [key.removesuffix(".weight") for key in keys]
        starts = tuple(f"{layer}{joint}" for layer in layers for joint in "._")
        names = [name for name in self.tensors.unread if name in keys or name.startswith(starts)]
        for name in names:
            del self.tensors.unread[name]
        return names[0] if names else keys[0]

    def dimensions(self, name: str, *ranks: int) -> list[int]:
        if len(shape := self.tensors.shape(name)) not in ranks:
            self.tensors.fail(name, f"has shape {shape}, but must have {ranks[0]} dimensions")
        return shape

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.source}: {cause}")

    def setting(self, settings: dict[str, Any], name: str, default: Any, *allowed: Any) -> Any:
        value = default if settings.get(name) is None else settings[name]
        value = value.strip().lower() if isinstance(value, str) else value
        if value not in allowed:
            self.refuse(f"{name}={value!r} is not supported; qcompile reads {list(allowed)}")
        return value

    def section(self, settings: dict[str, Any], name: str) -> dict[str, Any]:
        if not isinstance(found := settings.get(name) or {}, dict):
            self.refuse(f"{name} must be an object, got {found!r}")
        return found

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            self.refuse(f"{text!r} is no regular expression: {error}")

    def check_group(self, group_size: Any, multiple: int = 32) -> None:
        self.group_width(group_size, sys.maxsize, multiple)

    def group_width(self, group_size: Any, inputs: int, multiple: int = 32) -> int:
        if group_size in (None, -1) or (isinstance(group_size, int) and group_size >= inputs):
            return inputs
        if not isinstance(group_size, int) or group_size <= 0 or group_size % multiple:
            self.refuse(f"groups must be multiples of {multiple} channels, got {group_size!r}")
        return group_size

    def scales(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """One scale for the whole tensor comes in several shapes."""
        is_single = shape == (1, 1) and torch.Size(self.tensors.shape(name)).numel() == 1
        dtypes = (*SCALE_DTYPES, *(_EXPONENTS if self.has_powers else ()))
        scales = self.tensors.read(name, None if is_single else shape, dtypes).reshape(shape)
        return self._powers_of(name, scales) if scales.dtype in _EXPONENTS else scales

    def powers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Scales that must be e8m0."""
        return self._powers_of(name, self.tensors.read(name, shape, _EXPONENTS))

    def _powers_of(self, name: str, exponents: Tensor) -> Tensor:
        scales = POWERS_OF_TWO[exponents.view(torch.uint8).int()]
        if scales.isnan().any():
            self.tensors.fail(name, "holds NaN")
        return scales

    def whole_groups(self, name: str, inputs: int, width: int) -> int:
        if inputs % width:
            self.tensors.fail(name, f"has {inputs} input channels, which is no multiple of {width}")
        return inputs // width

    def order(self, name: str, inputs: int, width: int) -> Tensor | None:
        """The order of channels that makes the groups of a `g_idx` tensor consecutive."""
        if name not in self.tensors:
            return None
        groups = self.tensors.read(name, [inputs], (torch.int32, torch.int64))
        sorted_groups, order = groups.sort(stable=True)
        if not (sorted_groups == torch.arange(inputs) // width).all():
            self.tensors.fail(name, f"does not give each group {width} channels")
        return None if torch.equal(groups, sorted_groups) else order.int()

    def fp8(self, name: str, outputs: int, inputs: int) -> Tensor:
        codes = self.tensors.read(name, [outputs, inputs], (torch.float8_e4m3fn,))
        if (codes.view(torch.uint8) & 0x7F == 0x7F).any():
            self.tensors.fail(name, "holds NaN")
        return codes

    def check_block(self, block: Any) -> None:
        sizes = block if isinstance(block, list) else []
        if len(sizes) != 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
            self.refuse(f"a block must be two sizes, got {block!r}")

    def blocks(self, name: str, shape: tuple[int, int], block: Any) -> tuple[Tensor, int]:
        """A scale per row and group from one per block, and the groups' width."""
        self.check_block(block)
        width = self.group_width(block[1], shape[1], 128)
        scales = self.scales(name, (-(-shape[0] // block[0]), -(-shape[1] // width)))
        return scales[torch.arange(shape[0]) // block[0]], width


def unquoted(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: _unquoted(value) for name, value in settings.items()}


def _unquoted(value: Any) -> Any:
    """Configs that scripts or people wrote may have "128" or "True"."""
    if isinstance(value, dict):
        return unquoted(value)
    if isinstance(value, list):
        return list(map(_unquoted, value))
    word = str(value).strip().lower()
    if re.fullmatch(r"-?\d+(\.0)?", word):
        return int(float(word))
    return {"true": True, "false": False}.get(word, value)


def split_words(words: Tensor, bits: int) -> Tensor:
    """The fields of int32 words, lowest first, along the rows of a matrix."""
    fields = words.contiguous().view(torch.uint8)
    return fields if bits == 8 else split_nibbles(fields, 1)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unrotated(
    code_name: str, codes: Tensor, scales: Tensor, zeros: Tensor | None, width: int,
    order: Tensor | None = None,
) -> Quantized:  # fmt: skip
    inputs, channels = codes.shape[1], "plain"
    if order is not None:
        codes = codes[:, order]
        channels = f"ordered_{hashlib.sha256(str(order.tolist()).encode()).hexdigest()[:16]}"
    format = Format(
        code_type_named(code_name), 0 if width >= inputs else width, scales.dtype, channels
    )
    codes = pad(codes.contiguous().view(torch.uint8)).view(codes.dtype)
    return Quantized(format, inputs, codes, scales, zeros, order)


def in_blocks(
    code_name: str, codes: Tensor, scales: Tensor, width: int, factors: Tensor | None = None,
    minimums: Tensor | None = None,
) -> Quantized:  # fmt: skip
    """For the codes of `formats.blocks`. `factors` may be one for all, and default to 1."""
    (outputs, inputs), code_type = codes.shape, code_type_named(code_name)
    format = Format(code_type, width, scales.dtype, "plain")
    scales = F.pad(scales, (0, format.group_count(inputs) - scales.shape[1]))
    factors = torch.ones(()) if factors is None else factors
    factors = factors.float().expand(outputs, code_type.factor_count * -(-inputs // FACTOR_WIDTH))
    return Quantized(format, inputs, pad(codes), scales, minimums=minimums, factors=factors)
