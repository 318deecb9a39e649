"""Runs transformers' continuous batching on the paged kernels. Its scheduler owns the blocks."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cache import HookedDummyCache, PagedAttentionCache
from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator
from transformers.modeling_outputs import CausalLMOutput

from ..config import Config
from .cache import PAGE_SIZE, page_dtype, warn_of_reserve
from .chunking import step_budget
from .step import Pool, Step

_CONCURRENT_REQUESTS = 32
"""What the cache has room for at full length. Shorter requests fit in greater numbers."""


def sized(settings: Any, hints: Any, model: Any, options: Config) -> Any:
    """Fills in what the user left open. transformers would otherwise take most of the memory."""
    settings = copy.copy(settings or ContinuousBatchingConfig(page_size=PAGE_SIZE))
    settings.max_batch_tokens = settings.max_batch_tokens or step_budget(options, model.device)
    if any((settings.num_blocks, settings.num_sectors, settings.max_memory_percent)):
        return settings
    text, length, requests = (
        model.config.get_text_config(),
        options.max_model_len,
        _CONCURRENT_REQUESTS,
    )
    if hints is not None:
        requests = min(hints.num_requests, requests)
        if length is None and hints.max_generated_length:
            length = hints.max_prompt_length + hints.max_generated_length
    if length is None:
        length, requests = text.max_position_embeddings, 1
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        warn_of_reserve(
            length, 2 * length * text.num_hidden_layers * heads * size * model.dtype.itemsize
        )
    # The scheduler keeps a share of the blocks free for the requests under way.
    settings.num_blocks = (length // settings.page_size + 2) * requests * 5 // 4 + 1
    return settings


def is_probe(cache: object) -> bool:
    return isinstance(cache, HookedDummyCache)


def can_split(cache: object, kwargs: dict[str, Any]) -> bool:
    """Sliding windows and latent attention have other layouts, and keep transformers' own."""
    if not isinstance(cache, PagedAttentionCache) or "logits_to_keep" not in kwargs:
        return False
    allocators: list[Any] = list(cache.cache_allocators.values())
    return (
        [type(allocator) for allocator in allocators] == [FullAttentionCacheAllocator]
        and allocators[0].tokens_per_page % 16 == 0
        and allocators[0].head_dim >= 4
        and cache.config._attn_implementation == "sdpa"
        and cache.device.type == "cpu"
    )


def _as_pages(cache: Any, allocator: Any, kv_cache_dtype: str) -> tuple[Tensor, Tensor | None]:
    """Lays a page and its scales within each block, so that the scheduler's copies carry both."""
    blocks = cache.cache_tensor.view(-1, allocator.bytes_per_block)
    dtype = page_dtype(kv_cache_dtype, cache.dtype, blocks.device)
    layers, heads = allocator.pages_per_block, allocator.num_key_value_heads
    rows = torch.Size([layers, 2, heads, allocator.tokens_per_page])
    end = rows.numel() * allocator.head_dim * dtype.itemsize
    pages = blocks[:, :end].view(dtype).unflatten(1, (*rows, -1)).detach()
    if dtype.itemsize > 1:
        return pages, None
    scales = blocks[:, end : end + 4 * rows.numel()].view(torch.float32)
    return pages, scales.unflatten(1, rows).detach()


def run_split(
    run: Callable[[Step, dict[str, Any]], Any], kwargs: dict[str, Any], kv_cache_dtype: str
) -> Any:
    """Runs a packed batch as rectangles: all that decode in one, and prompts by their length."""
    cache = kwargs["cache"]
    (allocator,) = cache.cache_allocators.values()
    pages, scales = _as_pages(cache, allocator, kv_cache_dtype)
    query_ends, (key_ends,) = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"].values()
    totals = key_ends.diff()
    # Where no sequence has a past, nothing is listed to be read.
    slots = kwargs["read_index"][0] if len(kwargs["read_index"][0]) else kwargs["write_index"][0]

    rectangles = defaultdict(list)
    for row, (new, total) in enumerate(
        zip(query_ends.diff().tolist(), totals.tolist(), strict=True)
    ):
        if new > 0:
            rectangles[new, total if new > 1 else None].append(row)
    logits: dict[int, Tensor] = {}
    for (new, _), rows in rectangles.items():
        lengths = totals[rows]
        total = int(lengths.max())
        starts = torch.arange(0, total + allocator.tokens_per_page, allocator.tokens_per_page)
        firsts = (key_ends[rows, None] + starts).clamp_max(len(slots) - 1)
        table = (slots[firsts] // allocator.block_physical_stride).int()
        tokens = query_ends[rows, None] + torch.arange(new)
        inputs = {name: kwargs[name][0, tokens].long() for name in ("input_ids", "position_ids")}
        inputs["attention_mask"] = torch.arange(total) < lengths[:, None]
        step = Step(Pool(pages, scales, table), lengths, total, new)
        output = run(step, inputs | {"logits_to_keep": 1, "use_cache": True, "return_dict": True})
        logits.update(zip(rows, output.logits[:, -1], strict=True))
    # Only the last token of a sequence is ever sampled from.
    wanted = torch.searchsorted(query_ends[1:], kwargs["logits_to_keep"], right=True).tolist()
    stacked: Any = torch.stack([logits[row] for row in wanted])[None]
    return CausalLMOutput(logits=stacked)
