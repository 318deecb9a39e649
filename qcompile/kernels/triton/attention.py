"""A paged cache's write and attention, as operators that work on its pages in place."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...formats import anchors, rotation
from .launching import launch
from .programs import attention, pages

FEW_QUERIES = 16
"""The least tile of the tensor cores."""

_BUSY_PROGRAMS = 256
"""About two for each processor of a large GPU."""
_MOST_SHARES = 32
_TILE_BYTES = 16384
"""Of queries, keys or values. More would not fit every GPU's registers and shared memory."""
_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


class Cache(NamedTuple):
    """What a program is compiled for."""

    heads: int
    page_size: int
    rows: int
    """A page's keys of one layer, which its values follow."""
    size: int
    padded: int
    block: int
    exponent: int
    """The bits of FP8's, and zero for other pages."""
    least_anchor: float
    """As a mean square."""


class Softmax(NamedTuple):
    group: int
    """How many query heads share a key head."""
    soft_cap: float
    causal: bool
    from_end: bool
    nan_if_empty: bool
    precision: str | None
    """Of a product in float32. Triton's default keeps 11 bits, which is enough for 8-bit pages."""


def _layer(
    pool: Tensor, scales: Tensor | None, table: Tensor, lengths: Tensor, layer: int
) -> tuple[tuple[Any, ...], Cache]:
    """The first arguments of each program on pages."""
    heads, page_size, size = pool.shape[3:]
    described = Cache(
        heads, page_size, heads * page_size, size, max(triton.next_power_of_2(size), 16),
        rotation.key_block(size), _EXPONENT_BITS.get(pool.dtype, 0), anchors.LEAST_RMS**2,
    )  # fmt: skip
    own = pool[:, layer], None
    if scales is not None:
        own = pool[:, layer].view(torch.int8), scales[:, layer]  # type: ignore[assignment]
    strides = pool.stride(0), 0 if scales is None else scales.stride(0)
    sizes = strides, table.shape[1], len(pool)
    return (*own, table.contiguous(), lengths.contiguous(), *sizes), described


@torch.library.custom_op("qcompile::triton_append", mutates_args=("pool", "scales"))
def append(
    pool: Tensor, scales: Tensor | None, table: Tensor, lengths: Tensor, layer: int, key: Tensor,
    value: Tensor,
) -> None:  # fmt: skip
    """`key` and `value` are [batch, tokens, heads, size]."""
    arguments, cache = _layer(pool, scales, table, lengths, layer)
    batch, tokens = key.shape[:2]
    launch(
        pages.append, (batch * tokens, cache.heads), *arguments, key.contiguous(),
        value.contiguous(), tokens, cache, warps=1,
    )  # fmt: skip


def share_count(programs: int) -> int:
    """Among how many a sequence's keys are split. Lengths have no say, so a replay stays right."""
    count: int = triton.next_power_of_2(triton.cdiv(_BUSY_PROGRAMS, max(programs, 1)))
    return min(count, _MOST_SHARES)


@torch.library.custom_op("qcompile::triton_attend", mutates_args=())
def attend(
    query: Tensor, pool: Tensor, scales: Tensor | None, table: Tensor, lengths: Tensor, layer: int,
    length: int, scale: float, soft_cap: float, bias: Tensor | None, keep: Tensor | None,
    fill: float, causal: bool, from_end: bool, nan_if_empty: bool, has_tensor_cores: bool,
) -> Tensor:  # fmt: skip
    """`query` and the result are [batch, tokens, heads, size]."""
    arguments, cache = _layer(pool, scales, table, lengths, layer)
    batch, tokens, heads, size = query.shape
    precision = None if scales is not None or torch.version.hip else "tf32x3"
    softmax = Softmax(heads // cache.heads, soft_cap, causal, from_end, nan_if_empty, precision)
    is_few = tokens * softmax.group <= FEW_QUERIES
    is_16_bit = pool.dtype.itemsize == 2 and query.dtype is pool.dtype
    n = max(min(_TILE_BYTES // (cache.padded * (2 if is_16_bit else 4)), 64), FEW_QUERIES)
    m = 1 if not has_tensor_cores else FEW_QUERIES if is_few else n
    tiles = cache.heads * triton.cdiv(tokens * softmax.group, m)
    shares = share_count(batch * tiles) if is_few else 1
    y = query.new_empty(query.shape)
    results: tuple[Any, ...] = y, None, None
    if shares > 1:
        peaks, totals = query.new_empty(2, batch * tokens * heads * shares, dtype=torch.float32)
        results = peaks.new_empty(len(peaks), size), peaks, totals
    masks = [x if x is None else x.expand(batch, heads, tokens, length) for x in (bias, keep)]
    launch(
        attention.attend, (tiles, batch, shares), *arguments, query.contiguous(), *masks,
        *((0,) * 4 if x is None else x.stride() for x in masks), *results, tokens, length, scale,
        fill, cache, softmax, m, n, warps=4 if cache.padded < 128 else 8,
        stages=2,
    )  # fmt: skip
    if shares > 1:
        launch(attention.merge, (batch * tokens * heads,), *results, y, cache, softmax, shares)
    return y


@attend.register_fake
def _(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)
