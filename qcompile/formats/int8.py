"""Rotated int8: one float32 scale per output channel of a weight, and per token of an input."""

from typing import NamedTuple

import torch
from torch import Tensor

from .rotation import block_size, rotate

LARGEST = 127
MOST_CHANNELS = 2**31 // LARGEST**2 // 32 * 32
"""With more input channels a sum could overflow int32."""

WIDE_PEAK = {"dynamic": 5.0, "none": 0.0}
"""By activation scheme: a rotated token whose peak is this many times its root mean square also
sends its rounding error, as a second int8 row. That gives it 16 bits."""

REMAINDER_STEPS = 254


class Weight(NamedTuple):
    """The weight is `rotate_back(codes * scales)`, less the padding."""

    codes: Tensor
    scales: Tensor


class Tokens(NamedTuple):
    """The rotated input is `(codes + remainders / REMAINDER_STEPS) * steps`."""

    codes: Tensor
    remainders: Tensor
    steps: Tensor


def step_for(x: Tensor, largest: float = LARGEST) -> Tensor:
    """The distance between codes for each row. Its floor keeps the reciprocal finite."""
    return (x.abs().amax(-1, keepdim=True) / largest).clamp_min(torch.finfo(torch.float32).tiny)


def quantize(weight: Tensor) -> Weight:
    rotated = rotate(weight)
    steps = step_for(rotated)
    codes = (rotated * steps.reciprocal()).round().to(torch.int8)
    return Weight(codes, steps.squeeze(-1) / block_size(rotated.shape[-1]))


def quantize_tokens(x: Tensor, wide_peak: float) -> Tokens:
    rotated = rotate(x)
    steps = step_for(rotated)
    exact = rotated * steps.reciprocal()
    codes = exact.round()
    wide = wide_peak * exact.square().mean(-1, keepdim=True).sqrt() <= LARGEST
    remainders = ((exact - codes) * REMAINDER_STEPS).round() * wide
    return Tokens(codes.to(torch.int8), remainders.to(torch.int8), steps)
