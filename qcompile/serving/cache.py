"""`qcompile.KVCache`: a transformers cache that grows by pages."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import DEVICE_TYPES, Config
from ..formats.pages import DTYPES
from ..messages import format_bytes
from .step import Pool, Step

from transformers import Cache, DynamicCache  # isort: skip
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer  # isort: skip

PAGE_SIZE = 64
"""Beam search copies a sequence's last page on each step, and attention seeks once per page."""

_LEAST_CPU_LIMIT = 32768
"""Rotary models run past their stated length, and on the CPU unused pages cost nothing."""


class Geometry(NamedTuple):
    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


def dynamic_cache(config: Any) -> DynamicCache:
    """The cache that `generate()` would make."""
    return DynamicCache(config=config.get_text_config(decoder=True))


def pageable_layers(cache: Any) -> int:
    """How many layers a dynamic cache has, or 0 if any holds more than keys and values."""
    plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    return len(cache.layers) if plain else 0


def page_dtype(kv_cache_dtype: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if kv_cache_dtype != "auto" and device.type not in ("cpu", "cuda", "xla", "xpu"):
        raise ValueError(f'{device.type} cannot hold kv_cache_dtype="{kv_cache_dtype}"; use auto')
    return DTYPES.get(kv_cache_dtype, dtype)


def warn_of_reserve(tokens: int, size: int) -> None:
    warnings.warn(
        f"max_model_len is not set, so the cache is reserved for the model's own limit of {tokens} "
        f"tokens, which takes {format_bytes(size)}",
        stacklevel=1,
    )


class KVCache(Cache):
    """Keys and values in pages, optionally of 8 bits. No token is ever copied to make room."""

    def __init__(
        self, config: Any, kv_cache_dtype: str | None = None, max_model_len: int | None = None
    ) -> None:
        """`config` is the model's. The other two default to their environment variables."""
        self.options = Config(kv_cache_dtype=kv_cache_dtype, max_model_len=max_model_len)
        # Resolved here, since older releases of Dynamo cannot trace that.
        self._by_device = {device: self.options.for_device(device) for device in DEVICE_TYPES}
        count = pageable_layers(dynamic_cache(config))
        if count == 0:
            raise ValueError(f"{config.model_type} caches more than keys and values per token")
        super().__init__(layers=[])
        self.layer_count = count
        text = config.get_text_config(decoder=True)
        self.model_limit: int = getattr(text, "max_position_embeddings", None) or _LEAST_CPU_LIMIT
        self.reset()

    def reset(self) -> None:
        self.pool: Pool | None = None
        self.length = self.limit = 0
        self._dtype = torch.float32
        self._step: Step | None = None

    def begin(self, batch: int, new: int, geometry: Geometry) -> Step:
        """A view for one call. Its tokens count once `length` is set to its `total`."""
        if self.pool is None:
            self._dtype = geometry.dtype
            self.pool = self._reserve(batch, geometry)
        if batch != self.pool.table.shape[0]:
            raise ValueError(f"the cache holds {len(self.pool.table)} sequences, got {batch}")
        if (total := self.length + new) > self.limit:
            raise ValueError(f"{total} tokens are over the cache's max_model_len of {self.limit}")
        lengths = torch.full((batch,), total, dtype=torch.int32, device=geometry.device)
        return Step(self.pool, lengths, total, new)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self._step is None or layer_idx in self._step.written:
            batch, heads, new, size = key_states.shape
            geometry = Geometry(len(self), heads, size, value_states.dtype, key_states.device)
            self._step = self.begin(batch, new, geometry)
        step = self._step
        result = step.update(key_states, value_states, layer_idx)
        # Only a whole step counts, so that a call which fails leaves the cache as it was.
        if len(step.written) == self.layer_count:
            self.length, self._step = step.total, None
        return result

    def _reserve(self, batch: int, geometry: Geometry) -> Pool:
        layers, heads, size, dtype, device = geometry
        options = self._by_device.get(device.type, self.options)
        least = _LEAST_CPU_LIMIT if device.type == "cpu" else 0
        self.limit = options.max_model_len or max(self.model_limit, least)
        # Dynamo would compile anew for a table that is one page wide.
        width = max(-(-self.limit // PAGE_SIZE), 2)
        shape = [batch * width, layers, 2, heads, PAGE_SIZE, size]
        dtype = page_dtype(options.kv_cache_dtype, dtype, device)
        if device.type != "cpu" and options.max_model_len is None:
            warn_of_reserve(self.limit, torch.Size(shape).numel() * dtype.itemsize)
        pages, scales = torch.ops.qcompile.reserve(shape, dtype, device), None
        if dtype.itemsize == 1:
            scales = torch.ops.qcompile.reserve(shape[:-1], torch.float32, device)
        # Sequences take turns, so that the pages in use are the first ones.
        numbers = torch.arange(batch * width, dtype=torch.int32, device=device)
        return Pool(pages, scales, numbers.view(width, batch).T.contiguous())

    def _rearrange(self, sources: Tensor) -> None:
        """Makes sequence i a fork of `sources[i]`. They share full pages, which never change."""
        assert self.pool is not None
        pages, scales, table = self.pool
        full, width = self.length // PAGE_SIZE, table.shape[1]
        table, self._step = table[sources.to(table.device)], None
        if (count := table.numel()) > len(pages):
            used = int(table[:, : full + 1].max()) + 1
            pages, scales = (
                _resized(pages, used, count),
                scales if scales is None else _resized(scales, used, count),
            )
        free = torch.ones(len(pages), dtype=torch.bool, device=table.device)
        free[table[:, :full]] = False
        fresh = free.nonzero()[: len(table) * (width - full)].view(width - full, len(table)).T
        if partial := self.length % PAGE_SIZE:
            # Older releases of torch cannot index float8.
            for tensor in (pages,) if scales is None else (pages.view(torch.int8), scales):
                tensor[fresh[:, 0], :, :, :, :partial] = tensor[table[:, full], :, :, :, :partial]
        table[:, full:] = fresh
        self.pool = Pool(pages, scales, table)

    @torch.inference_mode()
    def batch_select_indices(self, indices: Tensor) -> None:
        if self.pool is not None:
            self._rearrange(torch.as_tensor(indices))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pool is not None:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative count of tokens, got {tokens_to_remove}")
        full = self.length // PAGE_SIZE
        self.length, self._step = max(self.length + int(tokens_to_remove), 0), None
        if self.length // PAGE_SIZE < full:
            self.batch_select_indices(torch.arange(self.batch_size))

    def read(self, layer: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """A float copy of one layer's keys and values."""
        if self.pool is None:
            return None, None
        lengths = self.pool.table.new_full((self.batch_size,), self.length)
        keys, values = torch.ops.qcompile.cache_read(
            *self.pool, lengths, layer, self.length, self._dtype
        )
        return keys, values

    @property
    def nbytes(self) -> int:
        """The size of the pages in use, with their scales."""
        if self.pool is None:
            return 0
        page = sum(tensor[0].nbytes for tensor in self.pool[:2] if tensor is not None)
        return page * len(self._pages_in_use())

    def _pages_in_use(self) -> Tensor:
        assert self.pool is not None
        used: Tensor = self.pool.table[:, : -(-self.length // PAGE_SIZE)].unique()
        return used

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle takes only the pages in use."""
        state = vars(self) | {"_step": None}
        if self.pool is not None:
            used = max([-1, *self._pages_in_use().tolist()]) + 1
            kept = [x if x is None else x[:used].clone().view(torch.uint8) for x in self.pool[:2]]
            state["pool"] = *kept, self.pool.table, self.pool.pages.dtype, len(self.pool.pages)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["pool"] is not None:
            pages, scales, table, dtype, count = state["pool"]
            if scales is not None:
                scales = _resized(scales.view(torch.float32), len(scales), count)
            self.pool = Pool(_resized(pages.view(dtype), len(pages), count), scales, table)

    @property
    def layers(self) -> list[Any]:
        return [_Layer(self, index) for index in range(self.layer_count)]

    @layers.setter
    def layers(self, _: object) -> None:
        """The base class sets this, but a layer here is only a view."""

    @property
    def batch_size(self) -> int:
        return -1 if self.pool is None else len(self.pool.table)

    @property
    def is_compileable(self) -> bool:
        """transformers means by this a fixed length."""
        return False

    def __len__(self) -> int:
        return self.layer_count

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return ((*self.read(layer), None) for layer in range(self.layer_count))

    def __repr__(self) -> str:
        return f"KVCache({self.length} tokens, {format_bytes(self.nbytes)})"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1


def _resized(tensor: Tensor, used: int, count: int) -> Tensor:
    shape = [count, *tensor.shape[1:]]
    resized: Tensor = torch.ops.qcompile.reserve(shape, tensor.dtype, tensor.device)
    resized[:used] = tensor[:used]
    return resized


class _Layer:
    """One layer, for code that reads `cache.layers[i].keys`."""

    is_sliding = is_compileable = supports_early_init = False
    is_croppable = is_initialized = True

    def __init__(self, cache: KVCache, index: int) -> None:
        self._cache, self._index = cache, index

    @property
    def keys(self) -> Tensor | None:
        return self._cache.read(self._index)[0]

    @property
    def values(self) -> Tensor | None:
        return self._cache.read(self._index)[1]

    def get_seq_length(self) -> int:
        return self._cache.length
