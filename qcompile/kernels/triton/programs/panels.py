"""Reads a weight from the bytes of `formats.packing`. `W` is its `linear.Panels`."""

import triton
import triton.language as tl

from ....formats import conditioning, packing
from .numbers import decode_fp8, hadamard, signs

DIRECTIONS = tl.constexpr(conditioning.MOST_DIRECTIONS)
PANEL = tl.constexpr(packing.PANEL)


@triton.jit
def _typed(at: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return at.to(tl.pointer_type(DTYPE))


@triton.jit
def panels_of(weight: tl.tensor, n: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Where the panel of each output channel starts. Channels past the end get the last one."""
    return weight + (tl.minimum(n, W.outputs - 1) // PANEL).to(tl.int64) * W.panel_bytes


@triton.jit
def read_codes(
    weight: tl.tensor, first_output: tl.tensor, first: tl.tensor, W: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """N outputs by K channels, one to a byte. Each panel's share is one run of memory."""
    BYTES: tl.constexpr = PANEL * W.bits // 8
    PANELS: tl.constexpr = N // PANEL
    starts = panels_of(weight, first_output + tl.arange(0, PANELS) * PANEL, W)
    run = tl.load(starts[:, None] + first * BYTES + tl.arange(0, K * BYTES)[None, :])
    if W.bits == 4:
        run = tl.reshape(run, (PANELS, K // 8, PANEL, 4))
        words = tl.permute(tl.join(run & 15, run >> 4 & 15), (0, 2, 1, 4, 3))
    elif W.codes == "fp8":
        words = tl.permute(tl.reshape(run, (PANELS, K // 4, PANEL, 2, 2)), (0, 2, 1, 4, 3))
    else:
        words = tl.permute(tl.reshape(run, (PANELS, K // 4, PANEL, 4)), (0, 2, 1, 3))
    return tl.reshape(words, (N, K))


@triton.jit
def to_levels(
    codes: tl.tensor, weight: tl.tensor, n: tl.tensor, group: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """Codes less their zero points, which float16 holds exactly."""
    if W.codes == "fp8":
        levels = decode_fp8(codes, 4)
    elif W.codes == "int8":
        levels = codes.to(tl.float16)
    else:
        at = panels_of(weight, n, W) + W.zeros + group * W.bits // 8 * PANEL + n % PANEL
        zeros = tl.load(at).to(tl.int32) >> (group * W.bits % 8) & (15 if W.bits == 4 else 255)
        levels = codes.to(tl.uint8, bitcast=True).to(tl.float16) - zeros.to(tl.float16)
    return levels


@triton.jit
def read_scales(weight: tl.tensor, n: tl.tensor, group: tl.tensor, W: tl.constexpr) -> tl.tensor:
    scales = _typed(panels_of(weight, n, W) + W.scales, W.scale_type)
    return tl.load(scales + group * PANEL + n % PANEL).to(tl.float32)


@triton.jit
def in_order(tail: tl.tensor, k: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The input channels that these columns of the codes multiply."""
    if W.ordered:
        k = tl.load(_typed(tail, tl.int32) + k, k < W.channels, W.channels)
    return k


@triton.jit
def part_count(tail: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """As `packing.part_count`. Reading it here keeps a captured graph right after an update."""
    return tl.load(_typed(tail, tl.int32)) if W.conditioned else tl.full((), 0, tl.int32)


@triton.jit
def read_balance(tail: tl.tensor, k: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return tl.load(_typed(tail + W.balance, tl.bfloat16) + k, k < W.channels, 0.0).to(tl.float32)


@triton.jit
def read_direction(tail: tl.tensor, skip: tl.tensor, k: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """`skip` is the bytes of the directions before it, which depend on the count of outputs."""
    at = _typed(tail + W.directions + skip, tl.bfloat16)
    return tl.load(at + k, k < W.channels, 0.0).to(tl.float32)


@triton.jit
def read_loadings(tail: tl.tensor, i: tl.constexpr, n: tl.tensor, W: tl.constexpr) -> tl.tensor:
    at = _typed(tail + W.loadings + i * W.direction_bytes, tl.float32)
    return tl.load(at + n, n < W.outputs, 0.0)


@triton.jit
def _balanced_values(
    weight: tl.tensor, first_output: tl.tensor, first: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    n, k = first_output + tl.arange(0, PANEL)[:, None], first + tl.arange(0, W.block)[None, :]
    codes = read_codes(weight, first_output, first, W, PANEL, W.block)
    values = to_levels(codes, weight, n, k // W.group, W) * read_scales(weight, n, k // W.group, W)
    if W.rotated:
        values = hadamard(values, W.block) * signs(W.block)
    if part_count(weight + W.tail, W) > 0:
        values *= read_balance(weight + W.tail, k, W)
    return values


@triton.jit
def dequantize(weight: tl.tensor, rows: tl.tensor, y: tl.tensor, W: tl.constexpr) -> None:
    """As `rounding.dequantize`, for one panel, or for one of `rows`."""
    place = tl.program_id(0).to(tl.int64)
    row = place * PANEL if rows is None else tl.maximum(tl.load(rows + place), 0)
    first_output, tail = row // PANEL * PANEL, weight + W.tail
    n, count = first_output + tl.arange(0, PANEL)[:, None], part_count(tail, W)
    which, along = tl.arange(0, DIRECTIONS)[None, :], tl.zeros((PANEL, DIRECTIONS), tl.float32)
    if count > 1:
        for first in range(0, W.depth, W.block):
            k = first + tl.arange(0, W.block)[None, :]
            values = _balanced_values(weight, first_output, first, W)
            for i in tl.static_range(DIRECTIONS):
                if i + 1 < count:
                    direction = read_direction(tail, i * W.direction_bytes, k, W)
                    along += tl.where(which == i, tl.sum(values * direction, 1)[:, None], 0.0)
    target, wanted = (n, n < W.outputs) if rows is None else (place + 0 * n, n == row)
    for first in range(0, W.depth, W.block):
        k = first + tl.arange(0, W.block)[None, :]
        values = _balanced_values(weight, first_output, first, W)
        for i in tl.static_range(DIRECTIONS):
            if i + 1 < count:
                part = tl.sum(tl.where(which == i, along, 0.0), 1)[:, None]
                direction = read_direction(tail, i * W.direction_bytes, k, W)
                values += (read_loadings(tail, i, n, W) - part) * direction
        k = in_order(tail, k, W)
        result = values.to(y.dtype.element_ty)
        tl.store(y + target * W.channels + k, result, wanted & (k < W.channels))
