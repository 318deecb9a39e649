"""Runs a packed batch through the graph that `generate()` uses.

That graph takes a rectangle of tokens with a block table and a length for each row. So each token
becomes a row of its own, whose length ends at that token. A long prompt stays one row instead,
where its tokens share their reads of the keys and only the last needs logits.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ...config import Config
from ...kernels.cpu import native
from ...kernels.interface import FLOATS
from ..cache import KVCache, is_pageable
from ..step import Pool, Step
from ..transformers_internals import CACHE, uses_sdpa

_LONG_PROMPT = 64
"""From here on, logits for each token cost more than another pass over the weights."""
_MOST_TOKENS = 512
"""In one call. Each row has logits for the whole vocabulary."""
_MOST_SCORES = 2**20
"""Tokens times keys in one call, with which its mask and attention's partial sums grow."""


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int
    """The position of the first."""
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def part(self, first: int, count: int) -> "Span":
        return Span(self.tokens[first : first + count], self.start + first, self.blocks)


def why_not_packed(model: Any) -> str | None:
    """What can be told without calling the model."""
    text = model.config.get_text_config(decoder=True)
    if model.device.type != "cpu" or model.dtype not in FLOATS:
        return f"the model is in {model.dtype} on {model.device.type}"
    if not uses_sdpa(text):
        return "the model's attention is not sdpa"
    parameters = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder or not {CACHE, "position_ids"} <= set(parameters):
        return "the model is no decoder that takes positions"
    if not is_pageable(plain := DynamicCache(config=text)):
        return "the model caches more than keys and values"
    if any(plain.is_sliding) or getattr(text, "kv_lora_rank", None):
        return "the model has sliding windows or latent attention"
    return native.describe_cpu(None).native_error


class Packer:
    """A model, and the pages of all the sequences that it runs."""

    def __init__(self, model: Any, options: Config) -> None:
        """Runs one token, to learn what the model caches."""
        self._model = model
        self._constants: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            self._constants["logits_to_keep"] = 1
        self._cache = KVCache(model.config, options.kv_cache_dtype, expected_length=1)
        token = torch.zeros(1, 1, dtype=torch.long)
        with torch.no_grad():
            self._logits(token, token.clone())
        self._sample = self._cache.pool if self._cache.is_all_closed() else None
        self._dtype = self._cache.store.dtype
        self._cache.is_packed = True
        self._tensors: list[Tensor] = []
        """The pages, and their scales if they have any."""

    @property
    def has_pages(self) -> bool:
        return self._sample is not None

    def _like(self) -> list[Tensor]:
        assert self._sample is not None
        return [tensor for tensor in self._sample[:2] if tensor is not None]

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0, :, :, :, 0].nbytes for tensor in self._like())

    @property
    def float_bytes_per_token(self) -> int:
        """In a cache of the model's dtype."""
        size: int = self._like()[0][0, :, :, :, 0].numel() * self._model.dtype.itemsize
        return size

    def reserve(self, blocks: int, page_size: int) -> None:
        self._tensors = [
            torch.ops.qcompile.reserve(
                [blocks, *x.shape[1:4], page_size, *x.shape[5:]], x.dtype, x.device
            )
            for x in self._like()
        ]

    def release(self) -> None:
        self._tensors = []

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        for tensor in self._tensors:
            data = tensor.view(torch.uint8)
            data[targets] = data[sources]

    def run(self, spans: list[Span]) -> Tensor:
        """Adds the spans to their sequences. Returns the logits after each one's last token."""
        if all(len(span.tokens) == 1 for span in spans) and len(spans) <= _LONG_PROMPT:
            return self._call(spans)
        logits: dict[int, Tensor] = {}
        with native.packed():
            for call in self._calls(spans):
                owners, rows = zip(*call, strict=True)
                last_rows = {owner: row for row, owner in enumerate(owners)}
                kept = self._call(list(rows))[list(last_rows.values())]
                logits.update(zip(last_rows, kept, strict=True))
        return torch.stack([logits[owner] for owner in range(len(spans))])

    def _calls(self, spans: list[Span]) -> Iterator[list[tuple[int, Span]]]:
        """The rows of each call, with the number of the span that each is from."""
        longest = max(span.end for span in spans)
        most = min(max(_MOST_SCORES // longest, _LONG_PROMPT), _MOST_TOKENS)
        rows: list[tuple[int, Span]] = []
        for owner, span in enumerate(spans):
            count = len(span.tokens)
            if count > _LONG_PROMPT:
                size = -(-count // -(-count // most))
                yield from ([(owner, span.part(i, size))] for i in range(0, count, size))
            else:
                rows += [(owner, span.part(i, 1)) for i in range(count)]
        # In 8 bits, a sequence's first key decides how the others are stored.
        groups = [rows]
        if len(self._tensors) > 1:
            groups = [[x for x in rows if (x[1].start > 0) == later] for later in (False, True)]
        for group in groups:
            yield from (group[i : i + most] for i in range(0, len(group), most))

    def _call(self, rows: list[Span]) -> Tensor:
        """The rows have one token each, or there is one row."""
        new, lengths = len(rows[0].tokens), [row.end for row in rows]
        # Dynamo would compile anew for a table that is one page wide.
        table = np.zeros((len(rows), max(2, *(len(row.blocks) for row in rows))), np.int32)
        for entries, row in zip(table, rows, strict=True):
            entries[: len(row.blocks)] = row.blocks
        pages, *scales = self._tensors
        pool, total = Pool(pages, next(iter(scales), None), torch.from_numpy(table)), max(lengths)
        step = Step(pool, torch.tensor(lengths, dtype=torch.int32), total, new)
        ends = np.array(lengths)[:, None]
        mask = torch.from_numpy((np.arange(total) < ends).astype(np.int64))
        ids = torch.tensor([row.tokens for row in rows])
        store = self._cache.store
        store.pool, store.length, store.dtype = pool, total - new, self._dtype
        try:
            with self._cache.stepping(step, total):
                logits = self._logits(ids, torch.from_numpy(ends + np.arange(-new, 0)), mask)
        finally:
            self._cache.reset()
        if len(step.written) != store.layers:
            raise RuntimeError("continuous batching cannot go on, as the model left its pages")
        return logits

    def _logits(self, ids: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
        logits: Tensor = self._model(**inputs, **{CACHE: self._cache}, **self._constants).logits
        return logits[:, -1]
