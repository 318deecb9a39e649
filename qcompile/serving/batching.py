"""Runs transformers' continuous batching on the paged kernels. Its scheduler owns the blocks."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ..config import Config
from .cache import stated_heads
from .chunking import step_budget
from .page_store import PAGE_SIZE, page_dtype, warn_of_reserve
from .step import Pool, Step
from .transformers_internals import BATCHING_CONFIG, CACHE, PackedBatch, packed_batch

_CONCURRENT_REQUESTS = 32
"""What the cache has room for at full length. Shorter requests fit in greater numbers."""


def sized(settings: Any, hints: Any, model: Any, options: Config) -> Any:
    """Fills in what the user left open. transformers would otherwise take most of the memory."""
    settings = copy.copy(settings or BATCHING_CONFIG.find()(page_size=PAGE_SIZE))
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
        heads, size = stated_heads(text) or (0, 0)
        warn_of_reserve(
            length, 2 * length * text.num_hidden_layers * heads * size * model.dtype.itemsize
        )
    # The scheduler keeps a share of the blocks free for the requests under way.
    settings.num_blocks = (length // settings.page_size + 2) * requests * 5 // 4 + 1
    return settings


def splittable(kwargs: dict[str, Any]) -> PackedBatch | str:
    """The batch of a call that `run_split` can take, or the reason why it cannot."""
    if isinstance(batch := packed_batch(kwargs), str):
        return batch
    *_, page_size, head_size = batch.page_shape
    if page_size % 16 or head_size < 4:
        return f"the kernels take no pages of {page_size} tokens and {head_size} channels"
    if not batch.blocks.is_cpu:
        return f"the model is on {batch.blocks.device.type}"
    return batch if "logits_to_keep" in kwargs else "the model gives logits for every token"


def _as_pages(batch: PackedBatch, kv_cache_dtype: str) -> tuple[Tensor, Tensor | None]:
    """Lays a page and its scales within each block, so that the scheduler's copies carry both."""
    blocks, rows = batch.blocks, torch.Size(batch.page_shape[:-1])
    dtype = page_dtype(kv_cache_dtype, batch.dtype, blocks.device)
    end = rows.numel() * batch.page_shape[-1] * dtype.itemsize
    pages = blocks[:, :end].view(dtype).unflatten(1, batch.page_shape).detach()
    if dtype.itemsize > 1:
        return pages, None
    scales = blocks[:, end : end + 4 * rows.numel()].view(torch.float32)
    return pages, scales.unflatten(1, rows).detach()


def run_split(
    run: Callable[[Step, dict[str, Any]], Any],
    batch: PackedBatch,
    kwargs: dict[str, Any],
    kv_cache_dtype: str,
) -> Any:
    """Runs a packed batch as rectangles: all that decode in one, and prompts by their length."""
    pages, scales = _as_pages(batch, kv_cache_dtype)
    query_ends, key_ends, page_size = batch.query_ends, batch.key_ends, batch.page_shape[3]
    totals = key_ends.diff()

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
        starts = torch.arange(0, total + page_size, page_size)
        firsts = (key_ends[rows, None] + starts).clamp_max(len(batch.key_blocks) - 1)
        table = batch.key_blocks[firsts].int()
        tokens = query_ends[rows, None] + torch.arange(new)
        inputs: dict[str, Any] = {
            name: kwargs[name][0, tokens].long() for name in ("input_ids", "position_ids")
        }
        inputs["attention_mask"] = torch.arange(total) < lengths[:, None]
        step = Step(Pool(pages, scales, table), lengths, total, new)
        inputs |= {CACHE: step, "logits_to_keep": 1, "use_cache": True, "return_dict": True}
        output = run(step, inputs)
        logits.update(zip(rows, output.logits[:, -1], strict=True))
    # Only the last token of a sequence is ever sampled from.
    wanted = torch.searchsorted(query_ends[1:], kwargs["logits_to_keep"], right=True).tolist()
    stacked: Any = torch.stack([logits[row] for row in wanted])[None]
    return CausalLMOutput(logits=stacked)
