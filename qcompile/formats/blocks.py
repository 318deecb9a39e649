"""Codes in small groups with two levels of scales, which only other tools' checkpoints have.

A weight is `level * (scale * factor) - minimum * second factor`. A group shares its scale and its
minimum, and `FACTOR_WIDTH` channels share their factors. csrc/linear/block_panels.h multiplies.
"""

from typing import ClassVar

import torch
from torch import Tensor

from .format import FACTOR_WIDTH, CodeType, Format, Quantized
from .nibbles import join_nibbles, split_nibbles

_RUN = 32
"""The channels whose low and high bits lie together."""


class BlockCodes(CodeType):
    dtype = torch.uint8
    weight_dtype = "int4"
    group_multiple = 16
    factor_count = 1
    zero: ClassVar[int] = 0
    """The code whose level is zero."""

    def choose_format(self, group_size: int | None, in_features: int) -> Format:
        return Format(self, group_size or _RUN, torch.float16, "plain")

    def check(self, format: Format) -> None:
        super().check(format)
        is_plain = format.channels == "plain" and not format.conditioned
        if not is_plain or not format.group_size or FACTOR_WIDTH % format.group_size:
            raise ValueError(f"needs plain channels in groups that divide 256, got {format}")

    def activation_span(self, format: Format) -> int:
        return min(format.group_size, _RUN)

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float() - self.zero

    def to_words(self, codes: Tensor) -> Tensor:
        """Each 32 codes give 4 words of their low 4 bits, then a word for each further bit.

        Byte j of such a word holds the high bits of the codes j, 4 + j, 8 + j and so on.
        """
        low, extra = join_nibbles(codes & 15, 4), self.bits - 4
        if extra == 0:
            return low
        fields = (codes >> 4).view(len(codes), -1, extra, 8 // extra, 4) << self._shifts(codes)
        high = fields.sum(3, dtype=torch.uint8).flatten(2)
        return torch.cat([low.view(len(codes), -1, _RUN // 2), high], 2).flatten(1)

    def from_words(self, words: Tensor) -> Tensor:
        if (extra := self.bits - 4) == 0:
            return split_nibbles(words, 4)
        low, high = words.unflatten(1, (-1, 4 * self.bits)).split([_RUN // 2, 4 * extra], 2)
        fields = high.unflatten(2, (extra, 1, 4)) >> self._shifts(words) & 2**extra - 1
        return split_nibbles(low.flatten(1), 4) | torch.flatten(fields, 1) << 4

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.bits - 4, dtype=torch.uint8, device=like.device)[:, None]

    def join(self, values: Tensor, run: int = 1) -> Tensor:
        return super().join(values, run) if self.bits == 4 else self.to_words(values)

    def split(self, joined: Tensor, run: int = 1) -> Tensor:
        return super().split(joined, run) if self.bits == 4 else self.from_words(joined)


class Uint5(BlockCodes):
    """GGUF's Q5_0."""

    name, label, bits, zero = "uint5", "w5{}_grouped", 5, 16


class Uint6(BlockCodes):
    """GGUF's Q6_K."""

    name, label, bits, zero = "uint6", "w6{}_grouped", 6, 32


class Uint4Min(BlockCodes):
    """GGUF's Q4_K and Q4_1."""

    name, label, bits, factor_count = "uint4_min", "w4{}_min", 4, 2


class Uint5Min(BlockCodes):
    """GGUF's Q5_K and Q5_1."""

    name, label, bits, factor_count = "uint5_min", "w5{}_min", 5, 2


class _Tabled(BlockCodes):
    bits = 4
    table: ClassVar[tuple[float, ...]]

    def levels(self, codes: Tensor) -> Tensor:
        return torch.tensor(self.table, dtype=torch.float32, device=codes.device)[codes.int()]


class Fp4(_Tabled):
    """e2m1, of MXFP4 and NVFP4."""

    name, label = "fp4", "fp4{}"
    table = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))


class Nf4(_Tabled):
    """Quantiles of the normal distribution (Dettmers et al., 2023), as bitsandbytes has them."""

    name, label = "nf4", "nf4{}"
    table = (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    )  # fmt: skip

    def round_input(self, x: Tensor, weight: Quantized, activation_scheme: str) -> Tensor:
        """Its levels are no integers, so the product is in float and needs no rounding."""
        return super().round_input(x, weight, "none")


BLOCK_CODES = (Uint5(), Uint6(), Uint4Min(), Uint5Min(), Fp4(), Nf4())
