"""Attention over pages. Several programs may share a sequence's keys, and `merge` joins them."""

import triton
import triton.language as tl

from .numbers import dot, hadamard
from .pages import locate, read_anchor, read_codes


@triton.jit
def _read_mask(
    mask: tl.tensor, strides: tl.tensor, sequence: tl.tensor, head: tl.tensor, token: tl.tensor,
    key: tl.tensor, seen: tl.tensor,
) -> tl.tensor:  # fmt: skip
    rows = sequence * strides[0] + head.to(tl.int64) * strides[1] + token.to(tl.int64) * strides[2]
    return tl.load(mask + rows[:, None] + key[None, :] * strides[3], seen, 0)


@triton.jit
def _finish(sums: tl.tensor, total: tl.tensor, NAN_IF_EMPTY: tl.constexpr) -> tl.tensor:
    return sums / (total if NAN_IF_EMPTY else tl.where(total == 0, 1.0, total))


@triton.jit
def attend(
    pages: tl.tensor, scales: tl.tensor, table: tl.tensor, lengths: tl.tensor, strides: tl.tensor,
    width: tl.tensor, count: tl.tensor, query: tl.tensor, bias: tl.tensor, keep: tl.tensor,
    bias_strides: tl.tensor, keep_strides: tl.tensor, y: tl.tensor, peaks: tl.tensor,
    totals: tl.tensor, tokens: tl.tensor, longest: tl.tensor, scale: tl.tensor, fill: tl.tensor,
    C: tl.constexpr, S: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """M queries of one key head, over N keys at a time. The heads of a group are rows.

    `S` is an `attention.Softmax`. With `peaks`, `y` gets the sums over this program's share.
    """
    sequence, key_head = tl.program_id(1).to(tl.int64), tl.program_id(0) % C.heads
    share, shares = tl.program_id(2), tl.num_programs(2)
    row, channel = (
        tl.program_id(0) // C.heads * M + tl.arange(0, M),
        tl.arange(0, C.padded)[None, :],
    )
    token, head = row // S.group % tokens, key_head * S.group + row % S.group
    place = (sequence * tokens + token) * C.heads * S.group + head
    q = tl.load(query + place[:, None] * C.size + channel, channel < C.size, 0.0)
    length = tl.minimum(tl.load(lengths + sequence), longest)
    ends = tl.full((M,), 0, tl.int32) + length
    if S.causal:
        ends = ends - (tokens - 1 - token) if S.from_end else tl.minimum(ends, token + 1)
    table += sequence * width

    if scales is None:
        q = q.to(tl.float32) if q.dtype != pages.dtype.element_ty else q
    else:
        q = q.to(tl.float32)
        anchored, anchor_key, anchor_value = read_anchor(
            pages, scales, table, strides, width, count, key_head, length > 0, C
        )
        anchor_count = tl.where(anchored, 1, 0)
        if C.exponent == 0 or anchored:
            q = hadamard(q, C.block)
        # The tensor cores keep 11 bits of a query, which is too few beside a large offset.
        anchor_scores = tl.sum(q * anchor_key, 1)

    peak, total = tl.full((M,), float("-inf"), tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, C.padded), tl.float32)
    span = tl.cdiv(tl.maximum(tl.max(ends), 0), N * shares) * N
    for first in range(share * span, tl.minimum(share * span + span, tl.max(ends)), N):
        key = first + tl.arange(0, N)
        page, slot, exists = locate(table, key, key < length, width, count, key_head, C)
        codes = pages + (page * strides[0] + slot * C.size)[:, None] + channel
        inside = exists[:, None] & (channel < C.size)
        if scales is None:
            scores = dot(q, tl.trans(tl.load(codes, inside, 0.0).to(q.dtype)), S.precision)
        else:
            steps = scales + page * strides[1] + slot
            is_anchor, key_steps = key < anchor_count, tl.load(steps, exists, 0.0)
            if anchored:
                keys = read_codes(codes, inside & (key > 0)[:, None], 0)
            else:
                keys = read_codes(codes, inside, C.exponent)
            scores = dot(q, tl.trans(keys)) * tl.abs(key_steps)[None, :]
            scores += tl.where((key_steps < 0)[None, :], anchor_scores[:, None], 0.0)
        scores *= scale
        if S.soft_cap != 0:
            scores = S.soft_cap * (2.0 * tl.sigmoid(2.0 * scores / S.soft_cap) - 1.0)
        seen = exists[None, :] & (key[None, :] < ends[:, None])
        if bias is not None:
            added = _read_mask(bias, bias_strides, sequence, head, token, key, seen)
            scores += added.to(tl.float32)
        if keep is not None:
            kept = _read_mask(keep, keep_strides, sequence, head, token, key, seen)
            scores = tl.where(kept != 0, scores, fill)
        scores = tl.where(seen, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total, peak = total * decay + tl.sum(weights, 1), higher
        sums *= decay[:, None]
        if scales is None:
            values = tl.load(codes + C.rows * C.size, inside, 0.0).to(q.dtype)
        else:
            if first < anchor_count:
                on_anchor = tl.sum(tl.where(is_anchor[None, :], weights, 0.0), 1)
                sums += on_anchor[:, None] * anchor_value
            weights *= tl.load(steps + C.rows, exists, 0.0)[None, :]
            values = read_codes(codes + C.rows * C.size, inside & ~is_anchor[:, None], C.exponent)
        sums += dot(weights.to(values.dtype), values, S.precision)

    is_query = row < tokens * S.group
    if peaks is None:
        sums = _finish(sums, total[:, None], S.nan_if_empty)
    else:
        place = place * shares + share
        tl.store(peaks + place, peak, is_query)
        tl.store(totals + place, total, is_query)
    inside = is_query[:, None] & (channel < C.size)
    tl.store(y + place[:, None] * C.size + channel, sums.to(y.dtype.element_ty), inside)


@triton.jit
def merge(
    sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor, y: tl.tensor, C: tl.constexpr,
    S: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one query."""
    query, channel = tl.program_id(0).to(tl.int64), tl.arange(0, C.padded)
    place = query * SHARES + tl.arange(0, SHARES)
    peak = tl.load(peaks + place)
    weights = tl.where(peak == float("-inf"), 0.0, tl.exp(peak - tl.max(peak)))
    parts = tl.load(sums + place[:, None] * C.size + channel[None, :], channel[None, :] < C.size)
    total = tl.sum(weights * tl.load(totals + place))
    result = _finish(tl.sum(parts * weights[:, None], 0), total, S.nan_if_empty)
    tl.store(y + query * C.size + channel, result.to(y.dtype.element_ty), channel < C.size)
