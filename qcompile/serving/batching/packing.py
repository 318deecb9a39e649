"""Runs a packed batch through the graph that `generate()` uses.

That graph takes a rectangle of tokens with a block table and a length for each row. So each token
becomes a row of its own, whose length ends at that token. A long or a lone prompt stays one row
instead, where its tokens share their reads of the keys and only the last needs logits. Decoding
replays the last call for as long as the batch keeps its shape.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ...config import Config
from ...kernels.cpu import native
from ...kernels.interface import FLOATS
from ..cache import KVCache, is_pageable
from ..decoding.passes import Replay
from ..step import Pool, Step
from ..transformers_internals import CACHE, uses_sdpa

_LONG_PROMPT = 64
"""From here on, logits for each token cost more than another pass over the weights."""
_MOST_TOKENS = 512
"""In one call. Each row has logits for the whole vocabulary."""
_MOST_SCORES = 2**20
"""Tokens times keys in one call, with which its mask and attention's partial sums grow."""
_MOST_FAILED_RECORDINGS = 4
"""In a row, until another prompt comes. Each costs about a millisecond."""

Record = Callable[..., tuple[Any, Replay | str]]
"""As the decoding loop's. It takes the model's `inputs`, and a context to go `around` the call."""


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


class _Recorded(NamedTuple):
    """The last call, and the arrays from which its replay reads each row's pages and length."""

    replay: Replay
    table: Any
    lengths: Any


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

    def __init__(self, model: Any, options: Config, record: Record) -> None:
        """Runs one token, to learn what the model caches."""
        self._model, self._record = model, record
        self._cache = KVCache(model.config, options.kv_cache_dtype, expected_length=1)
        self._constants = {CACHE: self._cache, "use_cache": True, "return_dict": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            self._constants["logits_to_keep"] = 1
        token = torch.zeros(1, 1, dtype=torch.long)
        with torch.no_grad():
            model(
                input_ids=token, position_ids=token.clone(), attention_mask=None, **self._constants
            )
        self._sample = self._cache.pool if self._cache.is_all_closed() else None
        self._dtype = self._cache.store.dtype
        self._cache.is_packed = True
        self._tensors: list[Tensor] = []
        """The pages, and their scales if they have any."""
        self._recorded: _Recorded | None = None
        self._failed_recordings = 0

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
        self._forget_step()
        self._tensors = [
            torch.ops.qcompile.reserve(
                [blocks, *x.shape[1:4], page_size, *x.shape[5:]], x.dtype, x.device
            )
            for x in self._like()
        ]

    def release(self) -> None:
        self._tensors = []
        self._forget_step()

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        for tensor in self._tensors:
            data = tensor.view(torch.uint8)
            data[targets] = data[sources]

    def run(self, spans: list[Span], follows_at_once: bool = False) -> Tensor:
        """Adds the spans to their sequences. Returns the logits after each one's last token.

        `follows_at_once` says that no request has come and no pause has ended since the last run.
        """
        if all(len(span.tokens) == 1 for span in spans) and len(spans) <= _LONG_PROMPT:
            if (replayed := self._replay(spans, follows_at_once)) is not None:
                return replayed
            return self._call(spans, self._failed_recordings < _MOST_FAILED_RECORDINGS)
        self._failed_recordings = 0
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
            if count > _LONG_PROMPT or len(spans) == 1:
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

    def _call(self, rows: list[Span], is_recorded: bool = False) -> Tensor:
        """The rows have one token each, or there is one row."""
        inputs, new, total = _inputs(rows), len(rows[0].tokens), max(row.end for row in rows)
        table, lengths = np.zeros(_table_shape(rows), np.int32), np.zeros(len(rows), np.int32)
        _fill(table, lengths, rows)
        pages, *scales = self._tensors
        pool = Pool(pages, next(iter(scales), None), torch.from_numpy(table))
        step, store = Step(pool, torch.from_numpy(lengths), total, new), self._cache.store
        self._forget_step()
        store.pool, store.length, store.dtype = pool, total - new, self._dtype
        inputs |= self._constants
        stepping = self._cache.stepping(step, total)
        if is_recorded:
            outputs, replay = self._record(inputs=inputs, around=stepping)
            if isinstance(replay, str):
                self._failed_recordings += 1
            else:
                self._recorded, self._failed_recordings = _Recorded(replay, table, lengths), 0
        else:
            with stepping:
                outputs = self._model(**inputs)
        if len(step.written) != store.layers:
            raise RuntimeError("continuous batching cannot go on, as the model left its pages")
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def _replay(self, rows: list[Span], follows_at_once: bool) -> Tensor | None:
        """None unless the last call had as many rows and pages, and the model is as it was."""
        if self._recorded is None:
            return None
        replay, table, lengths = self._recorded
        if table.shape != _table_shape(rows) or not replay.is_current(not follows_at_once):
            return None
        _fill(table, lengths, rows)
        logits = replay.run_with(_inputs(rows), 1, max(row.end for row in rows))
        return None if logits is None else logits[:, -1]

    def _forget_step(self) -> None:
        self._recorded = None
        self._cache.reset()


def _table_shape(rows: list[Span]) -> tuple[int, int]:
    # Dynamo would compile anew for a table that is one page wide.
    return len(rows), max(2, *(len(row.blocks) for row in rows))


def _fill(table: Any, lengths: Any, rows: list[Span]) -> None:
    for number, row in enumerate(rows):
        table[number] = row.blocks + [0] * (table.shape[1] - len(row.blocks))
        lengths[number] = row.end


def _inputs(rows: list[Span]) -> dict[str, Any]:
    mask = np.zeros((len(rows), max(row.end for row in rows)), np.int64)
    for number, row in enumerate(rows):
        mask[number, : row.end] = 1
    arrays = {
        "input_ids": np.array([row.tokens for row in rows], np.int64),
        "position_ids": np.array([range(row.start, row.end) for row in rows], np.int64),
        "attention_mask": mask,
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
