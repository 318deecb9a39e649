"""Rotated int8: one float32 scale per output channel of a weight, and per token of an input."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .format import CodeType, Format, Quantized
from .groups import step_for
from .rotation import block_size, rotate

LARGEST = 127
MOST_CHANNELS = 2**31 // LARGEST**2 // 32 * 32
"""With more input channels a sum could overflow int32."""

WIDE_PEAK = {"dynamic": 5.0, "patches": 7.0, "none": 0.0}
"""By activation scheme: a rotated token whose peak is this many times its root mean square also
sends its rounding error, as a second int8 row. That gives it 16 bits.

`patches` is `dynamic` for a convolution. Its taps differ in size and the padding's are zero, so an
ordinary patch has a higher peak than an ordinary token."""

REMAINDER_STEPS = 254

_NUDGE_DAMPING = 32
"""Counted as further channels. Without it a short row's nudge overshoots."""


class Tokens(NamedTuple):
    """The rotated input is `(codes + remainders / REMAINDER_STEPS) * steps`."""

    codes: Tensor
    remainders: Tensor
    steps: Tensor


def quantize_tokens(x: Tensor, wide_peak: float) -> Tokens:
    rotated = rotate(x)
    steps = step_for(rotated)
    exact = rotated * steps.reciprocal()
    codes = exact.round()
    wide = wide_peak * exact.square().mean(-1, keepdim=True).sqrt() <= LARGEST
    remainders = ((exact - codes) * REMAINDER_STEPS).round() * wide
    return Tokens(codes.to(torch.int8), remainders.to(torch.int8), steps)


def rounded_tokens(x: Tensor, activation_scheme: str) -> Tensor:
    codes, remainders, steps = quantize_tokens(x, WIDE_PEAK[activation_scheme])
    return (codes + remainders / REMAINDER_STEPS) * steps


def _round_keeping_sums(exact: Tensor) -> Tensor:
    """Rounds rotated rows so that each one's errors cancel on an input of equal channels.

    The error on the inputs' mean, as after GELU, is the same for every token, so no later layer
    averages it out. A slight nudge turns just enough near ties to cancel it. The sum is of
    integers, so its order changes no bit.
    """
    flat = rotate(exact.new_ones(exact.shape[-1])).sign()
    remainders = ((exact - exact.round()) * REMAINDER_STEPS).round()
    drift = (remainders * flat).to(torch.int32).sum(-1, keepdim=True, dtype=torch.int32)
    nudge = drift / ((flat.abs().sum() + _NUDGE_DAMPING) * REMAINDER_STEPS)
    return (exact + nudge * flat).round()


class Int8(CodeType):
    name = "int8"
    dtype = torch.int8
    label = "w8{}"
    weight_dtype = "int8"
    rounds_finely = True

    def choose_format(self, group_size: int | None, in_features: int) -> Format:
        return replace(INT8, conditioned=True)

    def check(self, format: Format) -> None:
        if format.group_size or format.scale_dtype is not torch.float32 or not format.rotated:
            raise ValueError(
                f"signed int8 is rotated, with float32 scales per channel, got {format}"
            )

    def refuse_channels(self, in_features: int) -> str | None:
        if in_features > MOST_CHANNELS:
            return f"int32 sums allow {MOST_CHANNELS} input channels, got {in_features}"
        return None

    def round_rows(self, weight: Tensor, format: Format) -> Quantized:
        """As the native packer does, which divides only the scales by the rotation's gain."""
        rotated = rotate(weight)
        steps = step_for(rotated)
        codes = _round_keeping_sums(rotated * steps.reciprocal())
        scales = steps / block_size(rotated.shape[-1])
        return Quantized(format, weight.shape[1], codes.to(self.dtype), scales)

    def round_input(self, x: Tensor, weight: Quantized, activation_scheme: str) -> Tensor:
        return rounded_tokens(x, activation_scheme)

    def trailer_size(self, groups: int) -> int:
        return torch.int32.itemsize

    def trailer(self, weight: Quantized) -> Tensor:
        """Undoes the 128 that a kernel adds to an input's codes to make them unsigned."""
        return -128 * weight.codes.sum(1, True, dtype=torch.int32)


INT8 = Format(Int8(), 0, torch.float32, "rotated")
