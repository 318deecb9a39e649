"""The description of a quantized weight, and the weight itself as plain tensors."""

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .conditioning import Conditioning
from .rotation import padded_size

CODE_DTYPES = {
    "int8": torch.int8,
    "uint4": torch.uint8,
    "uint8": torch.uint8,
    "fp8": torch.float8_e4m3fn,
}
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Format:
    """What a weight's bits mean. Layers of one format can share their rounded input."""

    codes: str
    """`int8` and `fp8` (e4m3) are signed. `uint4` and `uint8` come with zero points."""
    group_size: int
    """How many input channels share a scale: a multiple of 32, or 0 for all of them."""
    scale_dtype: torch.dtype
    channels: str
    """`plain`, `rotated`, or `ordered_` and a digest of the order."""
    conditioned: bool = False
    """Whether a weight may have a `Conditioning`. Each weight says for itself if it has."""

    def __post_init__(self) -> None:
        if self.codes not in CODE_DTYPES or self.scale_dtype not in SCALE_DTYPES:
            raise ValueError(f"{self} has an unknown type of code or scale")
        if not re.fullmatch(r"plain|rotated|ordered_\w+", self.channels):
            raise ValueError(f"{self} has an unknown arrangement of channels")
        multiple = 128 if self.codes == "fp8" else 32
        if self.group_size < 0 or self.group_size % multiple:
            raise ValueError(f"groups must be multiples of {multiple}, got {self.group_size}")
        if self.conditioned and self.ordered:
            raise ValueError(f"ordered channels cannot be conditioned, got {self}")
        if self.codes == "int8" and not str(self).startswith("int8,0,float32,rotated"):
            raise ValueError(f"signed int8 is rotated, with float32 scales per channel, got {self}")

    def __str__(self) -> str:
        scales = str(self.scale_dtype).removeprefix("torch.")
        return (
            f"{self.codes},{self.group_size},{scales},{self.channels}"
            + ",conditioned" * self.conditioned
        )

    @property
    def weight_dtype(self) -> str:
        """The value of the option that stands for this format."""
        return self.codes.removeprefix("u")

    @property
    def bits(self) -> int:
        return 4 if self.codes == "uint4" else 8

    @property
    def has_zeros(self) -> bool:
        return self.codes.startswith("u")

    @property
    def rotated(self) -> bool:
        return self.channels == "rotated"

    @property
    def ordered(self) -> bool:
        return self.channels.startswith("ordered")

    def group_width(self, in_features: int) -> int:
        """The last group may be shorter."""
        return min(self.group_size or padded_size(in_features), padded_size(in_features))

    def group_count(self, in_features: int) -> int:
        return -(-in_features // self.group_width(in_features))


@functools.cache
def parse_format(text: str) -> Format:
    """The inverse of `str`."""
    parts = re.fullmatch(r"(\w+),(\d+),(float32|bfloat16|float16),(\w+)(,conditioned)?", text)
    if parts is None:
        raise ValueError(f"{text!r} is not a format such as 'uint4,32,bfloat16,rotated'")
    return Format(parts[1], int(parts[2]), getattr(torch, parts[3]), parts[4], bool(parts[5]))


INT8 = Format("int8", 0, torch.float32, "rotated")
FP8 = Format("fp8", 0, torch.float32, "plain")


def choose_format(
    weight_dtype: str, group_size: int | None, in_features: int, is_output_layer: bool = False
) -> Format:
    """The format that a float weight is rounded to."""
    if weight_dtype == "fp8":
        return replace(FP8, conditioned=True)
    if weight_dtype == "int8" or is_output_layer:
        return replace(INT8, conditioned=True)
    # Narrow layers have few channels to average their errors over, and few bytes to save.
    by_shape = 32 if in_features < 768 else 64
    # bfloat16 scales cannot underflow, and the codes are rounded to the scale as it is stored.
    return Format("uint4", group_size or by_shape, torch.bfloat16, "rotated", conditioned=True)


class Quantized(NamedTuple):
    """`(codes - zeros) * scales` by group, then rotated back or put back in order."""

    format: Format
    in_features: int
    codes: Tensor
    """[out_features, padded_size(in_features)], one to an element."""
    scales: Tensor
    """[out_features, groups]. A block's scale is repeated in each of its rows."""
    zeros: Tensor | None = None
    """uint8, shaped like `scales`."""
    order: Tensor | None = None
    """int32 [in_features]: column `j` of the codes multiplies input channel `order[j]`."""
    conditioning: Conditioning | None = None
    """With one, the codes stand for its remainder."""


class Layout(NamedTuple):
    """All that it takes to read a packed weight."""

    format: Format
    out_features: int
    in_features: int
