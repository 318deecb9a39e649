"""8-bit keys that share a large offset, as those of Pythia and Qwen do.

Softmax ignores the offset, but rounding would spend all 8 bits on it. So where a sequence's first
key of a head is large, that token is the head's anchor, and all its keys are rotated int8,
whatever the pages' dtype. A negative scale marks the anchor's key and each key stored less it.

The anchor's own key needs more than 8 bits, and borrows up to 4 from its value, which is int8 too:

    key byte    the high 8 bits of the key's code
    value byte  the high bits of the value's code, then the low bits of the key's

The key's scale tells how many: the larger the key, the more.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .groups import step_for
from .rotation import key_block

LEAST_RMS = 4
"""Keys of most models stay under 3, where 8 bits are enough."""

_SIZES = (2**-5, 2**-3, 2**-2)
"""A key borrows one bit, and one more for each of these that its squared step reaches, which is
so from a root mean square of about 8, 16 and 24."""


class Rows(NamedTuple):
    """Keys or values as a page holds them: codes, and scales of [..., 1]."""

    codes: Tensor
    scales: Tensor

    def where(self, chosen: Tensor, other: "Rows") -> "Rows":
        return Rows(*(torch.where(chosen, a, b) for a, b in zip(self, other, strict=True)))


def is_wanted(key: Tensor) -> Tensor:
    """Whether a first key, not yet rotated, is large enough to be an anchor."""
    return key.square().mean(-1, keepdim=True) >= LEAST_RMS**2


def encode(key: Tensor, value: Tensor) -> tuple[Rows, Rows]:
    key_steps, value_steps = step_for(key), step_for(value)
    levels = _levels(key_steps, key.shape[-1])
    fine = (key * key_steps.reciprocal() * levels).round()
    high = (fine / levels).floor()
    coarse = ((value * value_steps.reciprocal()).round() / levels).floor()
    shared = coarse * levels + (fine - high * levels)
    return Rows(high.to(torch.int8), -key_steps), Rows(shared.to(torch.int8), value_steps)


def decode(key: Rows, value: Rows) -> tuple[Tensor, Tensor]:
    levels = _levels(key.scales, key.codes.shape[-1])
    shared = value.codes / levels
    coarse = shared.floor()
    middle = coarse * levels + (levels - 1) / 2
    return (key.codes + (shared - coarse)) * -key.scales, middle * value.scales


def encode_near(keys: Tensor, anchor: Tensor) -> Rows:
    """Stores each key less the anchor, if that is the smaller of the two."""
    differences = keys - anchor
    is_near = differences.abs().amax(-1, keepdim=True) < keys.abs().amax(-1, keepdim=True)
    stored = torch.where(is_near, differences, keys)
    steps = step_for(stored)
    codes = (stored * steps.reciprocal()).round().to(torch.int8)
    return Rows(codes, torch.where(is_near, -steps, steps))


def decode_near(keys: Rows, anchor: Tensor) -> Tensor:
    return keys.codes * keys.scales.abs() + torch.where(keys.scales < 0, anchor, 0)


def _levels(key_steps: Tensor, head_size: int) -> Tensor:
    """Two to the power of the borrowed bits."""
    size, levels = key_steps * key_steps * key_block(head_size), torch.full_like(key_steps, 2)
    for least in _SIZES:
        levels = torch.where(size >= least, 2 * levels, levels)
    return levels
