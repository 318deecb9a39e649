"""The Triton programs. `formats` is their reference. Their arguments have Triton's own types."""

import triton
import triton.language as tl

from ...formats.conditioning import MOST_DIRECTIONS

_DIRECTIONS = tl.constexpr(MOST_DIRECTIONS)
_TINY = tl.constexpr(1.1754944e-38)


@triton.jit
def _hadamard(x: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Each stage pairs neighbours, and moves the index's lowest bit to the top."""
    for stage in tl.static_range(7):
        if (1 << stage) < BLOCK:
            even, odd = tl.split(tl.reshape(x, (ROWS, BLOCK // 2, 2)))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, BLOCK))
    return x


@triton.jit
def _decode_fp8(codes: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """Moves the fields into a float16's, whose bias is 8 more than that of e4m3."""
    bits = codes.to(tl.uint8, bitcast=True).to(tl.uint16)
    if EXPONENT == 5:
        return (bits << 8).to(tl.float16, bitcast=True)
    else:  # noqa: RET505
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        return (half * 256.0).to(tl.float16)


@triton.jit
def _split(
    values: tl.tensor, count: tl.tensor, vectors: tl.tensor, inside: tl.tensor, depth: tl.tensor,
    along: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """As `Conditioning.split`, for one token and a conditioning of `count` parts."""
    rest = values
    for k in tl.static_range(_DIRECTIONS):
        if k + 1 < count:
            direction = tl.load(vectors + (k + 1) * depth, inside, 0.0)
            part = tl.sum(values * direction)
            tl.store(along + k, part)
            rest -= part * direction
    if count > 0:
        rest *= tl.load(vectors, inside, 0.0)
    return rest


@triton.jit
def _complete(
    result: tl.tensor, count: tl.tensor, along: tl.tensor, loadings: tl.tensor, outputs: tl.tensor
) -> tl.tensor:
    """As `Conditioning.complete`."""
    for k in tl.static_range(_DIRECTIONS):
        if k + 1 < count:
            result += tl.load(along + k) * tl.load(loadings + k * outputs)
    return result


@triton.jit
def round_tokens(
    x: tl.tensor, left: tl.tensor, steps: tl.tensor, parts: tl.tensor, vectors: tl.tensor,
    along: tl.tensor, channels: tl.tensor, depth: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ROTATE: tl.constexpr, LEFT: tl.constexpr,
) -> None:  # fmt: skip
    """One token. Its step also keeps a float16 result within range. FP8 has one per block."""
    token, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    index = tl.arange(0, ROWS)[:, None] * BLOCK + within[None, :]
    values = tl.load(x + token * channels + index, index < channels, 0.0).to(tl.float32)
    if parts is not None:
        own = along + token * _DIRECTIONS
        values = _split(values, tl.load(parts), vectors + index, index < depth, depth, own)
    if ROTATE:
        parity = within & (within >> 1)
        for shift in tl.static_range(3):
            parity ^= parity >> (4 >> shift)
        values = _hadamard(values * (1 - 2 * (parity & 1))[None, :], ROWS, BLOCK)
    # A maximum drops NaN, which this sum keeps.
    peaks = tl.max(tl.abs(values), 1) + tl.sum(values * 0.0, 1)
    if LEFT == "fp8":
        step = tl.maximum(peaks / 448.0, _TINY, tl.PropagateNan.ALL)
        spans = tl.cdiv(depth, BLOCK)
        tl.store(steps + token * spans + tl.arange(0, ROWS), step, tl.arange(0, ROWS) < spans)
        values = tl.clamp(values * (1.0 / step)[:, None], -448.0, 448.0)
        # Rounding here, to 3 bits or the subnormal step, leaves the conversion nothing to round.
        unit = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
        rounder = (unit + (20 << 23)).to(tl.float32, bitcast=True) * 1.5
        values = (values + rounder) - rounder
    else:
        step = tl.maximum((tl.max(peaks) + tl.sum(peaks * 0.0)) / 127.0, _TINY, tl.PropagateNan.ALL)
        tl.store(steps + token, step)
        values = values * (1.0 / step)
        if LEFT == "int8":
            values = (values + 12582912.0) - 12582912.0
    tl.store(left + token * depth + index, values.to(left.dtype.element_ty), index < depth)


@triton.jit
def multiply(
    left: tl.tensor, steps: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    bias: tl.tensor, parts: tl.tensor, along: tl.tensor, loadings: tl.tensor, y: tl.tensor,
    tokens: tl.tensor, outputs: tl.tensor, DEPTH: tl.constexpr,
    GROUP: tl.constexpr, CODES: tl.constexpr, LEFT: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of M tokens and N outputs. K divides GROUP. Rows past the end wrap around."""
    across = tl.cdiv(tokens, M)
    m = (tl.program_id(0) % across * M + tl.arange(0, M)).to(tl.int64)
    n = (tl.program_id(0) // across * N + tl.arange(0, N)).to(tl.int64)
    rows, columns = m % tokens, n % outputs
    total = tl.zeros((M, N), tl.int32 if LEFT == "int8" else tl.float32)
    for first in range(0, DEPTH, K):
        k = first + tl.arange(0, K)
        a = tl.load(left + rows[:, None] * DEPTH + k[None, :], k[None, :] < DEPTH, 0.0)
        if CODES == "uint4":
            pair = first // 2 + tl.arange(0, K // 2)[None, :]
            packed = tl.load(codes + columns[:, None] * (DEPTH // 2) + pair, pair < DEPTH // 2, 0)
            w = tl.interleave(packed & 15, (packed >> 4) & 15)
        else:
            w = tl.load(codes + columns[:, None] * DEPTH + k[None, :], k[None, :] < DEPTH, 0)
        if LEFT == "int8":
            total += tl.dot(a, tl.trans(w))
        else:
            group = first // GROUP * outputs + columns
            if LEFT == "fp8":
                w = w.to(tl.float8e4nv, bitcast=True)
            elif CODES == "fp8":
                w = _decode_fp8(w, 4)
            elif CODES == "int8":
                w = w.to(tl.float16)
            else:
                zero = tl.load(zeros + group).to(tl.float16)
                w = w.to(tl.uint8, bitcast=True).to(tl.float16) - zero[:, None]
            part = tl.dot(a, tl.trans(w)) * tl.load(scales + group)[None, :]
            if LEFT == "fp8":
                part *= tl.load(steps + rows * tl.cdiv(DEPTH, 128) + first // 128)[:, None]
            total += part
    result = total.to(tl.float32)
    if LEFT == "int8":
        result *= tl.load(scales + columns)[None, :]
    if LEFT != "fp8":
        result *= tl.load(steps + rows)[:, None]
    if parts is not None:
        own = along + rows[:, None] * _DIRECTIONS
        result = _complete(result, tl.load(parts), own, loadings + columns[None, :], outputs)
    if bias is not None:
        result += tl.load(bias + columns).to(tl.float32)[None, :]
    inside = (m < tokens)[:, None] & (n < outputs)[None, :]
    tl.store(y + m[:, None] * outputs + n[None, :], result.to(y.dtype.element_ty), inside)


@triton.jit
def scale_sums(
    sums: tl.tensor, steps: tl.tensor, scales: tl.tensor, bias: tl.tensor, parts: tl.tensor,
    along: tl.tensor, loadings: tl.tensor, y: tl.tensor, outputs: tl.tensor, N: tl.constexpr,
) -> None:  # fmt: skip
    """What `multiply` does after its loop, for N of one token's int32 sums."""
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * N + tl.arange(0, N)
    result = tl.load(sums + token * outputs + n, n < outputs).to(tl.float32)
    result = result * tl.load(scales + n, n < outputs) * tl.load(steps + token)
    if parts is not None:
        own = along + token * _DIRECTIONS
        result = _complete(result, tl.load(parts), own, loadings + n % outputs, outputs)
    if bias is not None:
        result += tl.load(bias + n, n < outputs).to(tl.float32)
    tl.store(y + token * outputs + n, result.to(y.dtype.element_ty), n < outputs)


@triton.jit
def _read_page(at: tl.tensor, inside: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    codes = tl.load(at, inside, 0)
    if EXPONENT == 0:
        return codes.to(tl.float32)
    else:  # noqa: RET505
        return _decode_fp8(codes, EXPONENT).to(tl.float32)


@triton.jit
def _read_anchor(
    key: tl.tensor, value: tl.tensor, key_step: tl.tensor, value_step: tl.tensor, inside: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """As `formats.anchors.decode`."""
    size = key_step * key_step * BLOCK
    levels = tl.where(size >= 0.25, 16, tl.where(size >= 0.125, 8, tl.where(size >= 0.03125, 4, 2)))
    shared = tl.load(value, inside, 0).to(tl.int32)
    low = shared & (levels - 1)
    fine = tl.load(key, inside, 0).to(tl.float32) + low / levels
    return fine * -key_step, (shared - low + (levels - 1) * 0.5) * value_step


@triton.jit
def attend(
    query: tl.tensor, pages: tl.tensor, scales: tl.tensor, table: tl.tensor, lengths: tl.tensor,
    bias: tl.tensor, keep: tl.tensor, y: tl.tensor, page_stride: tl.tensor, scale_stride: tl.tensor,
    page_count: tl.tensor, table_width: tl.tensor, bias_strides: tl.tensor, keep_strides: tl.tensor,
    tokens: tl.tensor, longest: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor, fill: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, PAGE: tl.constexpr, EXPONENT: tl.constexpr, CAUSAL: tl.constexpr,
    FROM_END: tl.constexpr, NAN_IF_EMPTY: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """M queries of one key head, over N keys at a time. The heads of a group are rows."""
    sequence, key_head = tl.program_id(0).to(tl.int64) // HEADS, tl.program_id(0) % HEADS
    row, channel = tl.program_id(1) * M + tl.arange(0, M), tl.arange(0, PADDED)[None, :]
    token, head = row // GROUP % tokens, key_head * GROUP + row % GROUP
    place = ((sequence * tokens + token) * HEADS * GROUP + head)[:, None] * SIZE + channel
    q = tl.load(query + place, channel < SIZE, 0.0).to(tl.float32) * scale
    length = tl.minimum(tl.load(lengths + sequence), longest)
    ends = tl.full((M,), 0, tl.int32) + length
    if CAUSAL:
        ends = ends - (tokens - 1 - token) if FROM_END else tl.minimum(ends, token + 1)

    home = tl.load(table + sequence * table_width, tl.minimum(length, table_width) > 0, -1)
    home = home.to(tl.int64)
    first_codes = pages + home * page_stride + key_head * PAGE * SIZE + channel
    first_steps = scales + home * scale_stride + key_head * PAGE
    key_step = tl.load(first_steps, (home >= 0) & (home < page_count), 0.0)
    anchored = key_step < 0
    anchor_count = tl.where(anchored, 1, 0)
    anchor_key, anchor_value = _read_anchor(
        first_codes, first_codes + HEADS * PAGE * SIZE, key_step,
        tl.load(first_steps + HEADS * PAGE, anchored, 0.0), channel < anchor_count * SIZE, BLOCK,
    )  # fmt: skip
    if EXPONENT == 0 or anchored:
        blocks = tl.reshape(q, (M * PADDED // BLOCK, BLOCK))
        q = tl.reshape(_hadamard(blocks, M * PADDED // BLOCK, BLOCK), (M, PADDED))
    # The tensor cores keep 11 bits of a query, which is too few beside a large offset.
    anchor_scores = tl.sum(q * anchor_key, 1)

    peak, total = tl.full((M,), float("-inf"), tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, PADDED), tl.float32)
    first, last = 0, tl.max(ends)
    while first < last:
        key = first + tl.arange(0, N)
        exists = (key < length) & (key // PAGE < table_width)
        page = tl.load(table + sequence * table_width + key // PAGE, exists, 0).to(tl.int64)
        exists &= (page >= 0) & (page < page_count)
        slot, inside = key_head * PAGE + key % PAGE, exists[:, None] & (channel < SIZE)
        codes, steps = (
            pages + (page * page_stride + slot * SIZE)[:, None] + channel,
            scales + page * scale_stride + slot,
        )
        is_anchor, key_steps = key < anchor_count, tl.load(steps, exists, 0.0)
        if anchored:
            keys = _read_page(codes, inside & (key > 0)[:, None], 0)
        else:
            keys = _read_page(codes, inside, EXPONENT)
        scores = tl.dot(q, tl.trans(keys)) * tl.abs(key_steps)[None, :]
        scores += tl.where((key_steps < 0)[None, :], anchor_scores[:, None], 0.0)
        if soft_cap != 0:
            scores = soft_cap * (2.0 * tl.sigmoid(2.0 * scores / soft_cap) - 1.0)
        seen = exists[None, :] & (key[None, :] < ends[:, None])
        if bias is not None:
            scores += _read_mask(bias, bias_strides, sequence, head, token, key, seen).to(
                tl.float32
            )
        if keep is not None:
            kept = _read_mask(keep, keep_strides, sequence, head, token, key, seen)
            scores = tl.where(kept != 0, scores, fill)
        scores = tl.where(seen, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total, peak = total * decay + tl.sum(weights, 1), higher
        sums = sums * decay[:, None]
        if first < anchor_count:
            sums += tl.sum(tl.where(is_anchor[None, :], weights, 0.0), 1)[:, None] * anchor_value
        weights *= tl.load(steps + HEADS * PAGE, exists, 0.0)[None, :]
        values = _read_page(codes + HEADS * PAGE * SIZE, inside & ~is_anchor[:, None], EXPONENT)
        sums += tl.dot(weights, values)
        first += N
    if not NAN_IF_EMPTY:
        total = tl.where(total == 0, 1.0, total)
    result = (sums / total[:, None]).to(y.dtype.element_ty)
    tl.store(y + place, result, (row < tokens * GROUP)[:, None] & (channel < SIZE))


@triton.jit
def _read_mask(
    mask: tl.tensor,
    strides: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    seen: tl.tensor,
) -> tl.tensor:
    rows = sequence * strides[0] + head.to(tl.int64) * strides[1] + token.to(tl.int64) * strides[2]
    return tl.load(mask + rows[:, None] + key[None, :] * strides[3], seen, 0)
