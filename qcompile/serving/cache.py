"""`qcompile.KVCache`: transformers' `DynamicCache`, with its tokens kept in pages."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import Config
from ..messages import format_bytes
from ..torch_internals.dynamo import is_tracing
from .cache_layers import PAGED_TYPES, PagedLayer
from .page_store import Geometry, PageStore, geometry_of, needs_gradient
from .step import Pool, Step
from .transformers_internals import FOR_KV_CACHE, lacking

from transformers import DynamicCache, EncoderDecoderCache  # isort: skip


def is_pageable(cache: Any) -> bool:
    """Whether this is transformers' default cache, and holds nothing but keys and values."""
    layers = cache.layers if type(cache) is DynamicCache else []
    return bool(layers) and all(type(layer) in PAGED_TYPES for layer in layers)


def own_cache(cache: Any) -> Any:
    """The part that holds the generated tokens."""
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def stated_heads(config: Any) -> tuple[int, int] | None:
    """The count and size of the key heads, by the usual names. A model may cache others."""
    names = "num_attention_heads", "hidden_size", "num_key_value_heads", "head_dim"
    queries, width, heads, size = (
        value if isinstance(value := getattr(config, name, None), int) else None for name in names
    )
    if not queries or not width:
        return None
    return heads or queries, size or width // queries


class KVCache(DynamicCache):
    """Keys and values in pages, optionally of 8 bits.

    Whatever pages cannot do is left to open layers (see `cache_layers`), which are those of a
    `DynamicCache`. So nothing depends on guessing right what a model or its user will do.
    """

    layers: list[Any]
    is_packed = False
    """Whether continuous batching plans its steps, whose rows then differ in length."""
    is_temporary = False
    """Whether `generate()` made it, and will not return it."""

    def __init__(
        self,
        config: Any,
        kv_cache_dtype: str | None = None,
        max_model_len: int | None = None,
        *,
        expected_length: int | None = None,
    ) -> None:
        """`config` is the model's. The next two default to their environment variables.

        `expected_length` is how many tokens to make room for at first.
        """
        options = Config(kv_cache_dtype=kv_cache_dtype, max_model_len=max_model_len)
        if reason := lacking(FOR_KV_CACHE):
            raise ImportError(f"qcompile.KVCache cannot be used, because {reason}")
        text = config.get_text_config(decoder=True)
        plain = DynamicCache(config=text)
        if not is_pageable(plain):
            raise ValueError(f"{config.model_type} caches more than keys and values per token")
        vars(self).update(vars(plain))
        model_length = getattr(text, "max_position_embeddings", None)
        self._store = PageStore(len(plain), options, model_length, expected_length)
        self._own: list[PagedLayer] = [
            PAGED_TYPES[type(layer)](layer, self._store, index)
            for index, layer in enumerate(plain.layers)
        ]
        self.layers = list(self._own)
        self._stated_heads = stated_heads(text)
        self._ends_steps = True
        """Whether `update` ends a step after the last layer. Otherwise `stepping` does."""

    @property
    def pool(self) -> Pool | None:
        return self._store.pool

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the keys and values in the pages, before any rounding to 8 bits."""
        return None if self.pool is None else self._store.dtype

    @property
    def store(self) -> PageStore:
        """The decoding loop steps it directly, while `is_all_closed`."""
        return self._store

    @property
    def step(self) -> Step | None:
        return self._store.step

    def begin(self, batch: int, new: int, dtype: torch.dtype, device: torch.device) -> Step | None:
        """Makes room for one call of the model, so that its graph need not.

        Pass the result to `stepping`. Given None, call the model without either.
        """
        if not (self._close_read_layers() or self._page_open_layers(batch)):
            return None
        if self._stated_heads is None and self.pool is None:
            return None
        heads, size = self._stated_heads or (0, 0)
        return self._store.begin(new, Geometry(batch, heads, size, dtype, device))

    @contextlib.contextmanager
    def stepping(self, step: Step, total: int) -> Iterator[None]:
        """Surrounds the call, which leaves `total` tokens. If it fails, the pages are as before."""
        store = self._store
        store.step, self._ends_steps = step, False
        try:
            yield
            if store.step is step and len(step.written) == store.layers:
                store.commit(total)
            elif store.step is step:
                self._open_all()
                if step.keep is not None:
                    for layer in self._own:
                        layer.crop(min(total - layer.get_seq_length(), 0))
        finally:
            store.step, self._ends_steps = None, True
            if store.length == 0:
                store.clear()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        store = self._store
        if store.step is None:
            self._begin_unplanned(key_states, value_states)
        step = store.step
        if self._is_closed(layer_idx) and store.takes(key_states, value_states, layer_idx):
            assert step is not None
            result = step.update(key_states, value_states, layer_idx)
            if self._ends_steps and len(step.written) == store.layers:
                store.commit(step.total)
            return result
        # Masks count the tokens that a window has dropped, and any padding of the step.
        before = self.layers[layer_idx].get_mask_sizes(key_states.shape[-2])[1]
        keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        after = 0 if step is None or step.keep is None else step.total - keys.shape[-2]
        if before or after:
            return F.pad(keys, (0, 0, before, after)), F.pad(values, (0, 0, before, after))
        return keys, values

    def _begin_unplanned(self, keys: Tensor, values: Tensor) -> None:
        geometry = geometry_of([keys, values])
        if geometry is None or needs_gradient([keys, values]):
            return
        # A graph cannot compare an open layer with the pages.
        if self.is_all_closed() if is_tracing() else self._close_read_layers():
            self._store.begin(keys.shape[2], geometry)

    def _is_closed(self, index: int) -> bool:
        if not 0 <= index < min(len(self._own), len(self.layers)):
            return False
        return self.layers[index] is self._own[index] and not self._own[index].is_open

    def is_all_closed(self) -> bool:
        """Whether the pages hold everything, with no step under way."""
        is_whole = self._store.step is None and len(self.layers) == len(self._own)
        return is_whole and all(self._is_closed(index) for index in range(len(self._own)))

    def _open_all(self) -> None:
        for layer in self._own:
            layer.open()
        self._store.clear()

    def _close_read_layers(self) -> bool:
        """Closes every layer if none was changed. Otherwise opens them all, and returns False."""
        opened = [layer for layer in self._own if layer.is_open]
        is_intact = self._store.step is None and self.layers == self._own
        if not is_intact or not all(layer.was_only_read() for layer in opened):
            self._open_all()
            return False
        for layer in opened:
            layer.close()
        return True

    def _page_open_layers(self, batch: int) -> bool:
        """Moves the tokens into new pages, if every layer has them all and in the same shape."""
        if self.layers != self._own:
            return False
        states = [x for layer in self._own for x in (layer.keys, layer.values)]
        geometry = geometry_of(states)
        if geometry is None or geometry.batch != batch or needs_gradient(states):
            return False
        lengths = {x.shape[2] for x in states} | {layer.get_seq_length() for layer in self._own}
        if len(lengths) > 1:
            return False
        step = self._store.begin(lengths.pop(), geometry)
        for index, layer in enumerate(self._own):
            step.update(layer.keys.detach(), layer.values.detach(), index)
            layer.close()
        self._store.commit(step.total)
        return True

    def check_dtype(self, device: torch.device) -> None:
        """After a model's first call, raises if what it caches rules out the 8 bits asked for."""
        wanted = self._store.options_on(device).kv_cache_dtype
        if wanted == "auto" or self.pool is not None:
            return
        if geometry_of([x for layer in self._own for x in (layer.keys, layer.values)]) is None:
            raise unpageable(wanted, "the model's differ")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._is_closed(layer_idx):
            return self._store.length_of(layer_idx)
        length: int = super().get_seq_length(layer_idx)
        return length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Attention always gets the whole length, and a sliding window is its mask's job."""
        if not self._is_closed(layer_idx):
            return sum(super().get_mask_sizes(query_length, layer_idx)), 0
        step = self._store.step
        if step is not None and layer_idx not in step.written and query_length == step.new:
            return step.total, 0
        return self._store.length_of(layer_idx) + query_length, 0

    def reset(self) -> None:
        self._store.clear()
        for layer in self._own:
            layer.close()
        for other in self.layers:
            if other not in self._own:
                other.reset()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove <= 0 and self.is_all_closed():
            self._store.shorten(-int(tokens_to_remove))
        else:
            super().crop(tokens_to_remove)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_all_closed():
            self._store.select(indices)
        else:
            super().batch_select_indices(indices)

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.is_all_closed():
            self._store.select(beam_idx)
        else:
            super().reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if not self.is_all_closed():
            super().batch_repeat_interleave(repeats)
        elif self.pool is not None:
            self._store.select(torch.arange(self.batch_size).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        return super().batch_size if self.pool is None else len(self.pool.table)

    @property
    def is_compileable(self) -> bool:
        """transformers means by this a fixed length, and asks on every step."""
        return False

    @property
    def nbytes(self) -> int:
        """The size of the pages in use with their scales, and of the open layers."""
        opened = [layer for i, layer in enumerate(self.layers) if not self._is_closed(i)]
        held = [x for layer in opened for x in (layer.keys, layer.values) if x is not None]
        return self._store.nbytes + sum(x.nbytes for x in held)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the pages leaves out the step under way."""
        for index in () if self.step is None else self.step.written:
            self._own[index].open()
        return vars(self) | {"_ends_steps": True}

    def __repr__(self) -> str:
        return f"KVCache({self.get_seq_length()} tokens, {format_bytes(self.nbytes)})"


def unpageable(kv_cache_dtype: str, reason: str) -> ValueError:
    return ValueError(
        f'kv_cache_dtype="{kv_cache_dtype}" needs keys and values of one shape in every layer and '
        f"nothing else, but {reason}; use auto"
    )
