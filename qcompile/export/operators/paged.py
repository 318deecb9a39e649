"""The operators of a paged cache. `formats.pages` describes its tensors."""

from typing import Any

import torch
from torch import Tensor

from ...formats import pages as reference
from ...kernels.cpu import recycling
from ...kernels.cpu.native import NativeKernel
from ...kernels.interface import FLOATS, AttentionKernel
from ...kernels.registry import kernel_for, provider_for
from ...passes.graph import nodes
from ...passes.graph.sites import AttentionSite, Heads, Pages, Scores
from ...program import eager
from ...program.values import View
from ...program.writer import Writer
from .library import expect, operator

_CACHE = "Tensor block_table, Tensor lengths, int layer"


def _check_cache(
    pages: Tensor, scales: Tensor | None, table: Tensor, lengths: Tensor, layer: int
) -> tuple[int, int]:
    """Returns the count and size of the heads. Under tracing, `int` fixes a page's shape."""
    device, dtypes = pages.device, (*FLOATS, *reference.DTYPES.values())
    expect("pages", pages, (None, None, 2, None, None, None), device, dtypes)
    layers, _, heads, page_size, size = map(int, pages.shape[1:])
    if 0 in (heads, size, page_size) or page_size % 16 or not 0 <= layer < layers:
        raise ValueError(
            f"pages must hold a multiple of 16 tokens and have layer {layer}, got {[*pages.shape]}"
        )
    if (scales is None) != (pages.dtype in FLOATS):
        raise ValueError(f"8-bit pages need scales and others take none, got {pages.dtype}")
    if scales is not None:
        expect("scales", scales, pages.shape[:-1], device, (torch.float32,))
    for tensor in (pages,) if scales is None else (pages, scales):
        step = 1
        for length, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1], strict=True):
            if length != 1 and stride != step:
                raise ValueError(f"each page must be contiguous, got strides {tensor.stride()}")
            step *= length
    expect("block_table", table, (None, None), device, (torch.int32,))
    expect("lengths", lengths, table.shape[:1], device, (torch.int32,))
    return heads, size


def _kernel(pages: Tensor, dtype: torch.dtype) -> AttentionKernel | None:
    site = AttentionSite(pages.shape[-1], pages.shape[-1], dtype, pages.dtype)
    kernel = kernel_for(site, pages.device, attention_dtype="float")
    return kernel if isinstance(kernel, AttentionKernel) else None


def _check_append(*arguments: Any) -> None:
    *cache, key, value = arguments
    heads, size = _check_cache(*cache)
    expect("key", key, (cache[2].shape[0], heads, None, size), cache[0].device)
    expect("value", value, key.shape, key.device)


@operator(
    f"cache_append(Tensor(a!) pages, Tensor(b!)? scales, {_CACHE}, Tensor key, Tensor value) -> ()",
    _check_append,
)
def _append(*arguments: Any) -> None:
    """`lengths` counts the new tokens too."""
    _check_append(*arguments)
    eager.run(provider_for(arguments[0].device), _write_append, *arguments)


def _write_append(writer: Writer, *arguments: Any) -> list[View]:
    writer.append(*arguments)
    return []


def _fake_read(*arguments: Any) -> tuple[Tensor, Tensor]:
    *cache, length, dtype = arguments
    heads, size = _check_cache(*cache)
    shape = cache[2].shape[0], heads, length, size
    return cache[0].new_empty(shape, dtype=dtype), cache[0].new_empty(shape, dtype=dtype)


@operator(
    f"cache_read(Tensor pages, Tensor? scales, {_CACHE}, SymInt length, ScalarType dtype) "
    "-> (Tensor, Tensor)",
    _fake_read,
)
def _read(*arguments: Any) -> tuple[Tensor, Tensor]:
    """A float copy, which compiled attention never makes."""
    _check_cache(*arguments[:5])
    reference.check_table(arguments[0], arguments[2], arguments[3], 0)
    return reference.read(*arguments)


def _check_query(query: Tensor, *cache: Any) -> None:
    heads, size = _check_cache(*cache[:5])
    expect("query", query, (cache[2].shape[0], None, None, size), cache[0].device)
    if query.shape[1] == 0 or query.shape[1] % heads:
        raise ValueError(f"{query.shape[1]} query heads cannot share {heads} key heads")


def _fake_attention(query: Tensor, *cache: Any, scale: float | None = None) -> Tensor:
    _check_query(query, *cache)
    batch, heads, tokens, size = query.shape
    return query.new_empty(batch, tokens, heads, size).transpose(1, 2)


@operator(
    f"paged_attention(Tensor query, Tensor pages, Tensor? scales, {_CACHE}, *, float? scale=None) "
    "-> Tensor",
    _fake_attention,
)
def _attention(query: Tensor, *cache: Any, scale: float | None = None) -> Tensor:
    """Causal attention for each sequence's last tokens, which are in the cache already."""
    _check_query(query, *cache)
    pages, _, table, lengths, _ = cache
    tokens, size = query.shape[2:]
    longest = min(max([0, *lengths.tolist()]), table.shape[1] * pages.shape[4])
    keys = Pages._make([*cache, longest, query.dtype])
    scores = Scores(size**-0.5 if scale is None else scale, causal=True, from_end=True)
    if not isinstance(kernel := _kernel(pages, query.dtype), NativeKernel):
        reference.check_table(pages, table, lengths, tokens)
    attend = nodes.attention if kernel is None else nodes.attention_by(kernel.attend)
    return attend(Heads(query), keys, scores, query.dtype).transpose(1, 2)


def _causal_mask(lengths: Tensor, queries: int, keep: Tensor) -> Tensor:
    """Narrows `keep`, of [sequences, 1, 1, keys], to what each of the last `queries` tokens sees.

    As an operator it tells the passes what a plain tensor cannot: that the mask is causal.
    """
    ends = lengths[:, None, None, None] + torch.arange(-queries, 0, device=keep.device)[:, None]
    return keep & (torch.arange(keep.shape[-1], device=keep.device) <= ends)


operator("causal_mask(Tensor lengths, SymInt queries, Tensor keep) -> Tensor", _causal_mask)(
    _causal_mask
)


def _fake_reserve(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


@operator("reserve(SymInt[] shape, ScalarType dtype, Device device) -> Tensor", _fake_reserve)
def _reserve(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros. On the CPU they take memory only where they are written."""
    size = torch.empty(shape, dtype=dtype, device="meta").nbytes
    if device.type != "cpu" or size == 0:
        return torch.zeros(shape, dtype=dtype, device=device)
    try:
        # Dynamo guards on the tensor that a view is of, and a detached one is of none.
        return torch.frombuffer(recycling.zeros(size), dtype=dtype).view(shape).detach()
    except OSError as error:
        raise MemoryError(
            f"no address space for a cache of {size:,} bytes; lower max_model_len"
        ) from error
