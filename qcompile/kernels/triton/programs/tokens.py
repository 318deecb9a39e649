"""Normalizes, rotates and rounds the input that several layers share.

The results have a slot for each way of rounding it. Slot 0 serves every weight without a
conditioning, and slot i + 1 serves weight i if it has one.
"""

import triton
import triton.language as tl

from .numbers import hadamard, nearest, nearest_fp8, peak, signs, step_for
from .panels import DIRECTIONS, in_order, part_count, read_balance, read_direction


@triton.jit
def _normalize(
    x: tl.tensor, k: tl.tensor, inside: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    NORM: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `nodes.norm`."""
    if NORM.centered:
        x = tl.where(inside, x - tl.sum(x) / CHANNELS, 0.0)
    x /= tl.sqrt(tl.sum(x * x) / CHANNELS + NORM.epsilon)
    if weight is not None:
        x *= tl.load(weight + k, inside, 0.0).to(tl.float32) + NORM.weight_offset
    if bias is not None:
        x += tl.load(bias + k, inside, 0.0).to(tl.float32)
    return x


@triton.jit
def _split(
    x: tl.tensor, k: tl.tensor, tail: tl.tensor, direction_bytes: tl.tensor, along: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `Conditioning.split`."""
    rest, count = x, part_count(tail, W)
    for i in tl.static_range(DIRECTIONS):
        if i + 1 < count:
            direction = read_direction(tail, i * direction_bytes, k, W)
            part = tl.sum(x * direction)
            tl.store(along + i, part)
            rest -= part * direction
    return rest * read_balance(tail, k, W)


@triton.jit
def round_tokens(
    x: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, tails: tl.tensor,
    each_direction_bytes: tl.tensor, codes: tl.tensor, steps: tl.tensor, along: tl.tensor,
    NORM: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One token, for one slot. FP8 has a step for each block. One for float16 keeps it in range."""
    token, slot = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tail, direction_bytes = tails[0], each_direction_bytes[0]
    for i in tl.static_range(1, len(tails)):
        if slot == i + 1:
            tail, direction_bytes = tails[i], each_direction_bytes[i]
    if (slot > 0) & (part_count(tail, W) == 0):
        return

    place = slot.to(tl.int64) * tl.num_programs(0) + token
    blocks = tl.arange(0, ROWS)
    index = blocks[:, None] * W.block + tl.arange(0, W.block)[None, :]
    k = in_order(tail, index, W)
    values = tl.load(x + token * W.channels + k, k < W.channels, 0.0).to(tl.float32)
    if NORM is not None:
        values = _normalize(values, k, k < W.channels, norm_weight, norm_bias, NORM, W.channels)
    if slot > 0:
        values = _split(values, k, tail, direction_bytes, along + place * DIRECTIONS, W)
    if W.rotated:
        values = hadamard(values * signs(W.block), W.block)

    peaks = peak(values, 1)
    if codes.dtype.element_ty == tl.float8e4nv:
        step = step_for(peaks, 448.0)
        tl.store(steps + place * W.blocks + blocks, step, blocks < W.blocks)
        values = nearest_fp8(values * (1.0 / step)[:, None], 4)
    else:
        step = step_for(peak(peaks, 0), 127.0)
        tl.store(steps + place, step)
        values *= 1.0 / step
        if codes.dtype.element_ty == tl.int8:
            values = nearest(values)
    tl.store(codes + place * W.depth + index, values.to(codes.dtype.element_ty), index < W.depth)
