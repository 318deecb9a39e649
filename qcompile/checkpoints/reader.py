"""What the readers of all formats share."""

import hashlib
import re
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from ..formats.format import SCALE_DTYPES, Format, Quantized
from ..formats.nibbles import split_nibbles
from ..formats.rotation import pad
from ..formats.table import code_type_named
from .files import Tensors
from .folder import CheckpointError

INT32 = (torch.int32,)


class Reader:
    """Turns the tensors of one quantized layer into a weight with exactly their values."""

    markers: ClassVar[tuple[str, ...]] = ()
    """A layer is quantized if it has a tensor of one of these names."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Tensors that describe how another engine rounds activations or its cache."""
    settings_file: ClassVar[str | None] = None
    """Where older tools wrote the settings that are now in `config.json`."""

    def __init__(self, settings: dict[str, Any], source: Path, tensors: Tensors) -> None:
        self.settings = {name: _unquoted(value) for name, value in settings.items()}
        self.source, self.tensors = source, tensors

    def features(self, layer: str) -> tuple[int, ...]:
        """The output and input channels, as far as the tensors alone tell them."""
        return tuple(self.tensors.shape(f"{layer}.weight"))

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        raise NotImplementedError

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.source}: {cause}")

    def setting(self, settings: dict[str, Any], name: str, default: Any, *allowed: Any) -> Any:
        value = default if settings.get(name) is None else settings[name]
        value = value.strip().lower() if isinstance(value, str) else value
        if value not in allowed:
            self.refuse(f"{name}={value!r} is not supported; qcompile reads {list(allowed)}")
        return value

    def group_width(self, group_size: Any, inputs: int, multiple: int = 32) -> int:
        if group_size in (None, -1) or (isinstance(group_size, int) and group_size >= inputs):
            return inputs
        if not isinstance(group_size, int) or group_size <= 0 or group_size % multiple:
            self.refuse(f"groups must be multiples of {multiple} channels, got {group_size!r}")
        return group_size

    def scales(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """One scale for the whole tensor comes in several shapes."""
        is_single = shape == (1, 1) and torch.Size(self.tensors.shape(name)).numel() == 1
        return self.tensors.read(name, None if is_single else shape, SCALE_DTYPES).reshape(shape)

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

    def blocks(
        self, layer: str, scale_name: str, shape: tuple[int, int], block: Any
    ) -> tuple[Tensor, int]:
        """A scale per row and group from one per block, and the groups' width."""
        if not (
            isinstance(block, list)
            and len(block) == 2
            and isinstance(block[0], int)
            and block[0] > 0
        ):
            self.refuse(f"a block must be two sizes, got {block!r}")
        width = self.group_width(block[1], shape[1], 128)
        scales = self.scales(
            f"{layer}.{scale_name}", (-(-shape[0] // block[0]), -(-shape[1] // width))
        )
        return scales[torch.arange(shape[0]) // block[0]], width


def _unquoted(value: Any) -> Any:
    """Configs that scripts or people wrote may have "128" or "True"."""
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
