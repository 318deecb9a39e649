"""A paged cache of keys and values: [page, layer, key or value, head, token, channel].

8-bit pages have a float32 scale per token and head. A table gives each sequence's pages in order.
"""

import torch
from torch import Tensor

from .int8 import step_for
from .rotation import block_size, hadamard

DTYPES = {"int8": torch.int8, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
"""By the value of `kv_cache_dtype`."""


def has_rotated_keys(pages: Tensor) -> bool:
    """Keys have outlier channels, which cost a fixed step much and a floating one nothing."""
    return pages.dtype is torch.int8 and pages.shape[-1] % 16 == 0


def _encode(x: Tensor, dtype: torch.dtype, rotated: bool, unscaled: bool) -> tuple[Tensor, Tensor]:
    x = hadamard(x.float()) if rotated else x.float()
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    steps = step_for(x, largest)
    if unscaled:
        # With a smaller peak, a token's typical values would be subnormal.
        steps = torch.where((steps <= 1) & (steps >= 2**-10 / largest), 1, steps)
    exact = (x * steps.reciprocal()).clamp(-largest, largest)
    codes = (exact if dtype.is_floating_point else exact.round()).to(dtype)
    return codes, steps.squeeze(-1) / (block_size(x.shape[-1]) if rotated else 1)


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
    for side, x in enumerate((key.transpose(1, 2), value.transpose(1, 2))):
        if scales is not None:
            x, steps = _encode(x, pages.dtype, side == 0 and has_rotated_keys(pages), unscaled)
            scales[page, layer, side, :, place] = steps
        pages[page, layer, side, :, place] = x.to(pages.dtype)


def read(
    pages: Tensor, scales: Tensor | None, table: Tensor, lengths: Tensor, layer: int,
    length: int, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Keys and values of [sequences, heads, length, size], with zeros past a sequence's end."""
    positions = torch.arange(length, device=pages.device)
    exists = positions < lengths[:, None]
    page, place = _locate(pages, table, positions * exists)

    def read_side(side: int) -> Tensor:
        # Older releases of torch cannot index float8.
        source = pages if scales is None or not pages.is_cpu else pages.view(torch.int8)
        x = source[page * exists, layer, side, :, place]
        x = x if x.dtype is pages.dtype else x.view(pages.dtype)
        if scales is not None:
            x = x.float() * scales[page * exists, layer, side, :, place, None]
            x = hadamard(x) if side == 0 and has_rotated_keys(pages) else x
        return torch.where(exists[..., None, None], x, 0).to(dtype).transpose(1, 2).contiguous()

    return read_side(0), read_side(1)
