"""One layer of a paged cache, as `formats.pages` describes it. `C` is its `attention.Cache`."""

import triton
import triton.language as tl

from .numbers import decode_fp8, encode_fp8, hadamard, nearest, peak, step_for


@triton.jit
def locate(
    table: tl.tensor, position: tl.tensor, exists: tl.tensor, width: tl.tensor, count: tl.tensor,
    head: tl.tensor, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The page of a key, its row there, and whether both exist. `table` is the sequence's own."""
    exists &= (position >= 0) & (position < width * C.page_size)
    page = tl.load(table + position // C.page_size, exists, 0).to(tl.int64)
    return page, head * C.page_size + position % C.page_size, exists & (page >= 0) & (page < count)


@triton.jit
def read_codes(at: tl.tensor, inside: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    codes = tl.load(at, inside, 0)
    return (codes if EXPONENT == 0 else decode_fp8(codes, EXPONENT)).to(tl.float32)


@triton.jit
def _levels(key_step: tl.tensor, C: tl.constexpr) -> tl.tensor:
    size = key_step * key_step * C.block
    return tl.where(size >= 0.25, 16, tl.where(size >= 0.125, 8, tl.where(size >= 0.03125, 4, 2)))


@triton.jit
def _decode_anchor(
    key: tl.tensor, value: tl.tensor, key_step: tl.tensor, value_step: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `anchors.decode`, from int32 codes."""
    levels = _levels(key_step, C)
    low = value & (levels - 1)
    return (key + low / levels) * -key_step, (value - low + (levels - 1) * 0.5) * value_step


@triton.jit
def _encode_anchor(
    key: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """As `anchors.encode`, to the arguments of `_decode_anchor`."""
    key_step, value_step = step_for(peak(key, None), 127.0), step_for(peak(value, None), 127.0)
    levels = _levels(key_step, C)
    fine = nearest(key * (1.0 / key_step) * levels).to(tl.int32)
    low = fine & (levels - 1)
    shared = nearest(value * (1.0 / value_step)).to(tl.int32) & -levels | low
    return (fine - low) // levels, shared, -key_step, value_step


@triton.jit
def read_anchor(
    pages: tl.tensor, scales: tl.tensor, table: tl.tensor, strides: tl.tensor, width: tl.tensor,
    count: tl.tensor, head: tl.tensor, has_first: tl.tensor, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Whether a head has an anchor, and its key and value, which are otherwise zero."""
    page, row, exists = locate(table, tl.full((), 0, tl.int32), has_first, width, count, head, C)
    channel = tl.arange(0, C.padded)[None, :]
    codes = pages + page * strides[0] + row * C.size + channel
    steps = scales + page * strides[1] + row
    key_step = tl.load(steps, exists, 0.0)
    anchored = key_step < 0
    inside = channel < tl.where(anchored, C.size, 0)
    key, value = _decode_anchor(
        tl.load(codes, inside, 0).to(tl.int32),
        tl.load(codes + C.rows * C.size, inside, 0).to(tl.int32),
        key_step,
        tl.load(steps + C.rows, anchored, 0.0),
        C,
    )
    return anchored, key, value


@triton.jit
def _encode(x: tl.tensor, EXPONENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    LARGEST: tl.constexpr = 127.0 if EXPONENT == 0 else 448.0 if EXPONENT == 4 else 57344.0
    step = step_for(peak(x, None), LARGEST)
    exact = x * (1.0 / step)
    return nearest(exact).to(tl.int8) if EXPONENT == 0 else encode_fp8(exact, EXPONENT), step


@triton.jit
def _rotate(key: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return hadamard(key, C.block) * (1.0 / C.block)


@triton.jit
def append(
    pages: tl.tensor, scales: tl.tensor, table: tl.tensor, lengths: tl.tensor, strides: tl.tensor,
    width: tl.tensor, count: tl.tensor, keys: tl.tensor, values: tl.tensor, tokens: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """As `pages.append`, for one head of one token of [sequences, tokens, heads, size]."""
    sequence, token = tl.program_id(0).to(tl.int64) // tokens, tl.program_id(0) % tokens
    head, channel = tl.program_id(1), tl.arange(0, C.padded)[None, :]
    past, inside = tl.load(lengths + sequence) - tokens, channel < C.size
    first = (sequence * tokens * C.heads + head) * C.size + channel
    source = first + token.to(tl.int64) * C.heads * C.size
    key, value = tl.load(keys + source, inside, 0.0), tl.load(values + source, inside, 0.0)
    table += sequence * width
    page, row, exists = locate(table, past + token, past >= 0, width, count, head, C)

    if scales is not None:
        exact_key, exact_value = key.to(tl.float32), value.to(tl.float32)
        rotated = _rotate(exact_key, C)
        key, key_step = _encode(rotated if C.exponent == 0 else exact_key, C.exponent)
        value, value_step = _encode(exact_value, C.exponent)
        anchored, anchor, _ = read_anchor(
            pages, scales, table, strides, width, count, head, past > 0, C
        )
        # Another program may not have written the first token yet.
        first_key = tl.load(keys + first, inside, 0.0).to(tl.float32)
        if (past == 0) & (tl.sum(first_key * first_key) / C.size >= C.least_anchor):
            first_value = tl.load(values + first, inside, 0.0).to(tl.float32)
            high, shared, high_step, shared_step = _encode_anchor(
                _rotate(first_key, C), first_value, C
            )
            anchor, _ = _decode_anchor(high, shared, high_step, shared_step, C)
            anchored = token > 0
            if token == 0:
                key, key_step = high.to(tl.int8), high_step
                value, value_step = shared.to(tl.int8), shared_step
        if anchored:
            is_near = peak(rotated - anchor, None) < peak(rotated, None)
            key, key_step = _encode(tl.where(is_near, rotated - anchor, rotated), 0)
            key_step = tl.where(is_near, -key_step, key_step)
        tl.store(scales + page * strides[1] + row, key_step, exists)
        tl.store(scales + page * strides[1] + row + C.rows, value_step, exists)

    at = pages + page * strides[0] + row * C.size + channel
    inside = channel < tl.where(exists, C.size, 0)
    tl.store(at, key.to(pages.dtype.element_ty), inside)
    tl.store(at + C.rows * C.size, value.to(pages.dtype.element_ty), inside)
