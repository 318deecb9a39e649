"""How many tokens one step takes, and how many the cache holds."""

import copy
from typing import Any

from ...config import Config
from ...kernels.roofline import token_budget
from ..cache import stated_heads
from ..page_store import PAGE_SIZE, warn_of_reserve
from ..transformers_internals import BATCHING_CONFIG

_CONCURRENT_REQUESTS = 32
"""What the cache has room for at full length. Shorter requests fit in greater numbers."""

_LEAST_SHARED_ROOM = 16384
"""In tokens, so that a model with a short context still serves many users at once."""


def sized(settings: Any, hints: Any, model: Any, options: Config, is_paged: bool) -> Any:
    """Fills in what the user left open. transformers would otherwise take most of the memory."""
    settings = copy.copy(settings or BATCHING_CONFIG.find()(page_size=PAGE_SIZE))
    is_offline = hints is not None and hints.num_requests > 0
    # transformers' own attention takes memory in the square of the budget.
    usage = "offline" if is_offline and is_paged else "serving"
    settings.max_batch_tokens = (
        settings.max_batch_tokens
        or options.max_num_batched_tokens
        or token_budget(model.device, usage)
    )
    if any((settings.num_blocks, settings.num_sectors, settings.max_memory_percent)):
        return settings
    length, requests = options.max_model_len, _CONCURRENT_REQUESTS
    if is_offline:
        requests = min(hints.num_requests, requests)
        if length is None and hints.max_generated_length:
            length = hints.max_prompt_length + hints.max_generated_length
    if length is None:
        length, requests = _own_limit(model), 1
        if is_paged:
            length = max(length, _LEAST_SHARED_ROOM)
            requests = 1 if options.kv_cache_dtype == "auto" else 2
    # The scheduler keeps a share of the blocks free for the requests under way.
    settings.num_blocks = (length // settings.page_size + 2) * requests * 5 // 4 + 1
    return settings


def _own_limit(model: Any) -> int:
    text = model.config.get_text_config()
    length: int = getattr(text, "max_position_embeddings", None) or _LEAST_SHARED_ROOM
    heads, size = stated_heads(text) or (0, 0)
    warn_of_reserve(
        length, 2 * length * text.num_hidden_layers * heads * size * model.dtype.itemsize
    )
    return length
