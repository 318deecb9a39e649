"""A paged cache of keys and values: [page, layer, key or value, head, token, channel].

8-bit pages have a float32 scale per token and head. A table gives each sequence's pages in order.
`anchors` says how they hold large keys.
"""

import torch
from torch import Tensor

from . import anchors
from .anchors import Rows
from .groups import step_for
from .rotation import hadamard, key_block

DTYPES = {"int8": torch.int8, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
"""By the value of `kv_cache_dtype`."""


def _takes_anchors(pages: Tensor) -> bool:
    """XLA cannot read float8 as bytes."""
    return pages.dtype is torch.int8 or pages.device.type != "xla"


def _recast(rows: Rows, dtype: torch.dtype) -> Rows:
    return rows if rows.codes.dtype is dtype else Rows(rows.codes.view(dtype), rows.scales)


def _rotate(keys: Tensor) -> Tensor:
    return keys if key_block(keys.shape[-1]) == 1 else hadamard(keys)


def _encode(x: Tensor, dtype: torch.dtype, unscaled: bool) -> Rows:
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    steps = step_for(x, largest)
    if unscaled:
        # With a smaller peak, a token's typical values would be subnormal.
        steps = torch.where((steps <= 1) & (steps >= 2**-10 / largest), 1, steps)
    exact = (x * steps.reciprocal()).clamp(-largest, largest)
    codes = (exact if dtype.is_floating_point else exact.round()).to(dtype)
    return Rows(codes, steps)


def _decode(rows: Rows) -> Tensor:
    return rows.codes.float() * rows.scales


def _index(
    pages: Tensor, layer: int, side: int | None, page: Tensor, place: Tensor
) -> tuple[Tensor, ...]:
    """Picks [sequences, tokens, heads] of one side, or with None of both, stacked.

    Inductor would copy the whole pool for a number or a slice here, and for a write to each side.
    Reads take one side, since inside an operator XLA misreads slices of an unbound tensor.
    """
    both, heads = (torch.arange(count, device=pages.device) for count in pages.shape[2:4])
    sides = both[:, None, None, None] if side is None else torch.full_like(heads, side)
    return page[..., None], torch.full_like(heads, layer), sides, heads, place[..., None]


def _rows_at(
    pages: Tensor, scales: Tensor, layer: int, page: Tensor, place: Tensor
) -> tuple[Rows, Rows]:
    """Keys and values of [sequences, tokens, heads, size]."""
    # Older releases of torch cannot index float8.
    source = pages.view(torch.int8) if pages.is_cpu else pages
    indices = (_index(pages, layer, side, page, place) for side in (0, 1))
    keys, values = (Rows(source[index], scales[index][..., None]) for index in indices)
    return _recast(keys, pages.dtype), _recast(values, pages.dtype)


def _locate(pages: Tensor, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The page, and the place in it, of each of a [sequences, tokens] tensor of positions."""
    size = pages.shape[4]
    return table.gather(1, positions // size).long(), positions % size


def check_table(pages: Tensor, table: Tensor, lengths: Tensor, fewest: int) -> None:
    """What csrc/attention/pages.h checks, for the paths that do not go through it."""
    page_size, width = pages.shape[4], table.shape[1]
    if ((lengths < fewest) | (lengths > width * page_size)).any():
        raise IndexError(f"lengths must be from {fewest} to {width * page_size}, got {lengths}")
    used = torch.arange(width, device=table.device) * page_size < lengths[:, None]
    if (used & ((table < 0) | (table >= len(pages)))).any():
        raise IndexError(f"block_table names a page that is not among the {len(pages)}")


def is_unscaled(pages: Tensor, scales: Tensor, table: Tensor, lengths: Tensor, layer: int) -> bool:
    positions = torch.arange(int(lengths.max()), device=pages.device)
    page, place = _locate(pages, table, positions * (positions < lengths[:, None]))
    return bool((scales[page, layer, :, :, place] == 1).all())


def append(
    pages: Tensor, scales: Tensor | None, table: Tensor, lengths: Tensor, layer: int,
    key: Tensor, value: Tensor, unscaled: bool = False,
) -> None:  # fmt: skip
    """Writes [sequences, heads, tokens, size] tensors as each sequence's last tokens.

    If `unscaled`, a token that e5m2's own range can hold gets a scale of 1.
    """
    positions = lengths[:, None] + torch.arange(-key.shape[2], 0, device=pages.device)
    page, place = _locate(pages, table, positions)
    index = _index(pages, layer, None, page, place)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if scales is None:
        pages[index] = torch.stack([key, value]).to(pages.dtype)
        return
    if key.shape[1] == 0:
        return
    first = _rows_at(pages, scales, layer, *_locate(pages, table, positions[:, :1] * 0))
    is_first = (positions == 0)[..., None, None]
    tokens = _encode_tokens(pages, key.float(), value.float(), first, is_first, unscaled)
    # IPEX replaces torch's `cat` on the CPU with one that takes no float8.
    target = pages.view(torch.int8) if pages.is_cpu else pages
    sides = (_recast(side, target.dtype) for side in tokens)
    codes, steps = map(torch.stack, zip(*sides, strict=True))
    target[index], scales[index] = codes, steps.squeeze(-1)


def _encode_tokens(
    pages: Tensor, key: Tensor, value: Tensor, first: tuple[Rows, Rows], is_first: Tensor,
    unscaled: bool,
) -> tuple[Rows, Rows]:  # fmt: skip
    """`first` is what the pages have for each sequence's first token, which may be among these."""
    rotated = _rotate(key) / key_block(key.shape[-1])
    keys = _encode(rotated if pages.dtype is torch.int8 else key, pages.dtype, unscaled)
    values = _encode(value, pages.dtype, unscaled)
    if not _takes_anchors(pages):
        return keys, values
    starts, new = is_first[:, :1], anchors.encode(rotated[:, :1], value[:, :1])
    is_anchored = torch.where(starts, anchors.is_wanted(key[:, :1]), first[0].scales < 0)
    anchor_key, anchor_value = (
        a.where(starts, _recast(b, torch.int8)) for a, b in zip(new, first, strict=True)
    )
    later = anchors.encode_near(rotated, anchors.decode(anchor_key, anchor_value)[0])
    keys = anchor_key.where(is_first, later).where(is_anchored, _recast(keys, torch.int8))
    values = anchor_value.where(is_anchored & is_first, _recast(values, torch.int8))
    return _recast(keys, pages.dtype), _recast(values, pages.dtype)


def _decode_tokens(pages: Tensor, keys: Rows, values: Rows) -> tuple[Tensor, Tensor]:
    """Takes whole sequences."""
    if not _takes_anchors(pages):
        return _decode(keys), _decode(values)
    first = [_recast(Rows(x.codes[:, :1], x.scales[:, :1]), torch.int8) for x in (keys, values)]
    anchor_key, anchor_value = anchors.decode(*first)
    is_anchored = first[0].scales < 0
    positions = torch.arange(keys.codes.shape[1], device=pages.device)
    is_anchor = is_anchored & (positions == 0)[:, None, None]
    later = anchors.decode_near(_recast(keys, torch.int8), anchor_key)
    key = _rotate(torch.where(is_anchor, anchor_key, later))
    if pages.dtype is not torch.int8:
        key = torch.where(is_anchored, key, _decode(keys))
    return key, torch.where(is_anchor, anchor_value, _decode(values))


def read(
    pages: Tensor, scales: Tensor | None, table: Tensor, lengths: Tensor, layer: int,
    length: int, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Keys and values of [sequences, heads, length, size], with zeros past a sequence's end."""
    positions = torch.arange(length, device=pages.device)
    exists = positions < lengths[:, None]
    page, place = _locate(pages, table, positions * exists)
    page = page * exists
    if scales is None:
        sides = tuple(pages[_index(pages, layer, side, page, place)] for side in (0, 1))
    else:
        sides = _decode_tokens(pages, *_rows_at(pages, scales, layer, page, place))
    key, value = (
        torch.where(exists[..., None, None], x, 0).to(dtype).transpose(1, 2).contiguous()
        for x in sides
    )
    return key, value
