"""The product of rounded tokens with a packed weight, and all that follows it in a branch.

A tile has outputs for rows and tokens for columns. Tensor cores take their left operand from
registers, which is where the weight is decoded.
"""

import triton
import triton.language as tl

from .numbers import dot
from .panels import DIRECTIONS, part_count, read_codes, read_loadings, read_scales, to_levels


@triton.jit
def _activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """As `nodes.ACTIVATIONS`."""
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif NAME == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "silu":
        x *= tl.sigmoid(x)
    elif NAME == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif NAME == "relu6":
        x = _up_to_six(x)
    elif NAME == "hardsigmoid":
        x = _up_to_six(x + 3.0) / 6.0
    else:
        tl.static_assert(NAME == "hardswish")
        x *= _up_to_six(x + 3.0) / 6.0
    return x


@triton.jit
def _up_to_six(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))


@triton.jit
def _product(
    codes: tl.tensor, steps: tl.tensor, along: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    first_output: tl.tensor, token: tl.tensor, tokens: tl.tensor, SLOT: tl.constexpr,
    W: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    INPUT: tl.constexpr = codes.dtype.element_ty
    SCALES_EACH_PART: tl.constexpr = tl.float8e4nv == INPUT or W.group < W.depth
    n, count = first_output + tl.arange(0, TILE.outputs)[:, None], part_count(weight + W.tail, W)
    place = token + tl.where(count > 0, SLOT, 0).to(tl.int64) * tokens
    total = tl.zeros((TILE.outputs, TILE.tokens), tl.int32 if tl.int8 == INPUT else tl.float32)
    for first in tl.range(0, W.depth, TILE.channels, loop_unroll_factor=TILE.unrolled):
        w = read_codes(weight, first_output, first, W, TILE.outputs, TILE.channels)
        x = tl.load(codes + place * W.depth + first + tl.arange(0, TILE.channels)[:, None])
        if tl.float8e4nv == INPUT:
            w = w.to(INPUT, bitcast=True)
        elif tl.float16 == INPUT:
            w = to_levels(w, weight, n, first // W.group, W)
        part = dot(w, x)
        if SCALES_EACH_PART:
            part *= read_scales(weight, n, first // W.group, W)
        if tl.float8e4nv == INPUT:
            part *= tl.load(steps + place * W.blocks + first // W.block)
        total += part

    y = total.to(tl.float32)
    if not SCALES_EACH_PART:
        y *= read_scales(weight, n, 0, W)
    if tl.float8e4nv != INPUT:
        y *= tl.load(steps + place)
    for i in tl.static_range(DIRECTIONS * W.conditioned):
        if i + 1 < count:
            y += tl.load(along + place * DIRECTIONS + i) * read_loadings(weight + W.tail, i, n, W)
    if bias is not None:
        y += tl.load(bias + n, n < W.outputs, 0.0).to(tl.float32)
    return y


@triton.jit
def multiply(
    codes: tl.tensor, steps: tl.tensor, along: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    gate: tl.tensor, gate_bias: tl.tensor, residual: tl.tensor, y: tl.tensor, tokens: tl.tensor,
    SLOT: tl.constexpr, ACTIVATION: tl.constexpr, W: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of `activation(product) * gate + residual`. The gate has the slot after SLOT."""
    across = tl.cdiv(tokens, TILE.tokens)
    m = tl.program_id(0) % across * TILE.tokens + tl.arange(0, TILE.tokens)[None, :]
    first_output = tl.program_id(0) // across * TILE.outputs
    token = tl.minimum(m, tokens - 1).to(tl.int64)
    result = _product(codes, steps, along, weight, bias, first_output, token, tokens, SLOT, W, TILE)
    if ACTIVATION is not None:
        result = _activate(result, ACTIVATION)
    if gate is not None:
        result *= _product(
            codes, steps, along, gate, gate_bias, first_output, token, tokens, SLOT + 1, W, TILE
        )
    n = first_output + tl.arange(0, TILE.outputs)[:, None]
    at, inside = m.to(tl.int64) * W.outputs + n, (m < tokens) & (n < W.outputs)
    if residual is not None:
        result += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(y + at, result.to(y.dtype.element_ty), inside)
