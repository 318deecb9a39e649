"""Rotating and rounding, with the same bits on every GPU."""

import triton
import triton.language as tl

_TINY = tl.constexpr(1.1754944e-38)


@triton.jit
def hadamard(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A pair's sum of bits gives each its partner by shuffles, with no shared memory."""
    for stage in tl.static_range(7):
        if (1 << stage) < BLOCK:
            pairs = tl.reshape(x, (x.numel >> (stage + 1), 2, 1 << stage))
            bits = pairs.to(tl.int32, bitcast=True)
            partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
            is_first = tl.arange(0, 2)[None, :, None] == 0
            x = tl.reshape(partners + tl.where(is_first, pairs, -pairs), x.shape)
    return x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr = None) -> tl.tensor:
    """One row or column needs no tensor cores. Without those, Triton's own product spills."""
    if a.shape[0] == 1:
        return tl.sum(tl.trans(a).to(tl.float32) * b.to(tl.float32), 0)[None, :]
    elif b.shape[1] == 1:  # noqa: RET505
        return tl.sum(a.to(tl.float32) * tl.trans(b).to(tl.float32), 1)[:, None]
    else:
        return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def signs(BLOCK: tl.constexpr) -> tl.tensor:
    """As `rotation.signs`, for one block."""
    within = tl.arange(0, BLOCK)[None, :]
    parity = within & (within >> 1)
    for shift in tl.static_range(3):
        parity ^= parity >> (4 >> shift)
    return 1 - 2 * (parity & 1)


@triton.jit
def peak(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A maximum drops NaN, which the sum keeps."""
    return tl.max(tl.abs(x), AXIS) + tl.sum(x * 0.0, AXIS)


@triton.jit
def step_for(peak: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.maximum(peak / LARGEST, _TINY, tl.PropagateNan.ALL)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Ties go to even. Past 1.5 * 2**23, a float32 has no fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def nearest_fp8(x: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """In float32, so that no conversion has anything left to round."""
    LARGEST: tl.constexpr = 448.0 if EXPONENT == 4 else 57344.0
    LEAST_NORMAL: tl.constexpr = (121 if EXPONENT == 4 else 113) << 23
    x = tl.clamp(x, -LARGEST, LARGEST)
    unit = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, LEAST_NORMAL)
    rounder = (unit + ((16 + EXPONENT) << 23)).to(tl.float32, bitcast=True) * 1.5
    return (x + rounder) - rounder


@triton.jit
def encode_fp8(x: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """Takes the fields from a float16's, whose bias is 8 more than that of e4m3."""
    half = (nearest_fp8(x, EXPONENT) * (2.0**-8 if EXPONENT == 4 else 1.0)).to(tl.float16)
    bits = half.to(tl.uint16, bitcast=True)
    return (bits >> 8 & 0x80 | bits >> (3 + EXPONENT) & 0x7F).to(tl.int8)


@triton.jit
def decode_fp8(codes: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """To float16."""
    bits = codes.to(tl.uint8, bitcast=True).to(tl.uint16)
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << (3 + EXPONENT)).to(tl.float16, bitcast=True)
    if EXPONENT == 4:
        half = (half * 256.0).to(tl.float16)
    return half
