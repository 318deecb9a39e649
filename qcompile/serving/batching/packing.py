"""Runs a packed batch through the graph that `generate()` uses.

That graph takes a rectangle of tokens with a block table and a length for each row. So each token
becomes a row of its own, whose length ends at that token. A long or a lone prompt stays one row
instead, where its tokens share their reads of the keys and only the last needs logits.

One call is recorded, and the others replay it for as long as the model stays as it is. The rows
that end a span come first, so that a replay can stop the others once they are in the cache.
"""

import contextlib
import inspect
import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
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
"""From here on, a prompt repays a pass over the weights of its own."""
_MOST_TOKENS = 512
"""In one call. Unless it is a replay, each row has logits for the whole vocabulary."""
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
        self._replay: Replay | None = None
        self._failed_recordings = 0
        with torch.no_grad():
            self._call_model(_inputs([Span([0], 0, [])]), contextlib.nullcontext())
        pool = self._cache.pool if self._cache.is_all_closed() else None
        self._like = [x.to("meta") for x in (pool or ())[:2] if x is not None]
        """As `_tensors`, but for their sizes."""
        self._dtype = self._cache.store.dtype
        self._cache.is_packed = True
        self._tensors: list[Tensor] = []
        """The pages, and their scales if they have any."""
        self._resident = 0
        """How many of the first blocks are known to have their memory."""

    @property
    def has_pages(self) -> bool:
        return bool(self._like)

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0, :, :, :, 0].nbytes for tensor in self._like)

    @property
    def float_bytes_per_token(self) -> int:
        """In a cache of the model's dtype."""
        size: int = self._like[0][0, :, :, :, 0].numel() * self._model.dtype.itemsize
        return size

    def reserve(self, blocks: int, page_size: int) -> None:
        self._resident = 0
        self._tensors = [
            torch.ops.qcompile.reserve(
                [blocks, *x.shape[1:4], page_size, *x.shape[5:]], x.dtype, self._model.device
            )
            for x in self._like
        ]

    def release(self) -> None:
        self._tensors = []
        self._forget_step()

    def fault_in(self, share: float, more_bytes: int) -> Iterator[None]:
        """Gives memory to the first `share` of the blocks and some more, a block for each item."""
        pages = self._tensors[0]
        end = min(int(share * len(pages)) + more_bytes // pages[0].nbytes, len(pages))
        while self._resident < end:
            pages[self._resident].view(torch.uint8).view(-1)[:: mmap.PAGESIZE].bitwise_or_(0)
            self._resident += 1
            yield

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        for tensor in self._tensors:
            data = tensor.view(torch.uint8)
            data[targets] = data[sources]

    def run(self, spans: list[Span], follows_at_once: bool = False) -> Tensor:
        """Adds the spans to their sequences. Returns the logits after each one's last token.

        `follows_at_once` says that no request has come and no pause has ended since the last run.
        """
        if all(len(span.tokens) == 1 for span in spans) and len(spans) <= _LONG_PROMPT:
            return self._call(spans, len(spans), follows_at_once)
        self._failed_recordings = 0
        logits = None
        with native.packed():
            for call in self._calls(spans):
                last = {owner: row for owner, row in call if row.end == spans[owner].end}
                others = [row for owner, row in call if row.end < spans[owner].end]
                found = self._call([*last.values(), *others], max(len(last), 1))[: len(last)]
                if len(last) == len(spans):
                    return found
                logits = found.new_empty(len(spans), found.shape[1]) if logits is None else logits
                logits[list(last)] = found
        assert logits is not None
        return logits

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

    def _call(self, rows: list[Span], wanted: int, follows_at_once: bool = False) -> Tensor:
        """The rows have one token each, or there is one row. The first `wanted` need logits."""
        pages, *scales = self._tensors
        pool, inputs = Pool(pages, next(iter(scales), None), _table(rows)), _inputs(rows)
        lengths = torch.from_numpy(np.array([row.end for row in rows], np.int32))
        logits = None
        if self._replay is not None and self._replay.is_current(not follows_at_once):
            logits = self._replay.run_on(pool, lengths, inputs, wanted)
        if logits is None:
            step = Step(pool, lengths, max(row.end for row in rows), len(rows[0].tokens))
            logits = self._call_on(pool, step, inputs)
        return logits[:, -1]

    def _call_on(self, pool: Pool, step: Step, inputs: dict[str, Any]) -> Tensor:
        self._forget_step()
        store = self._cache.store
        store.pool, store.length, store.dtype = pool, step.total - step.new, self._dtype
        outputs = self._call_model(inputs, self._cache.stepping(step, step.total))
        if len(step.written) != store.layers:
            raise RuntimeError("continuous batching cannot go on, as the model left its pages")
        logits: Tensor = outputs.logits
        return logits

    def _call_model(self, inputs: dict[str, Any], around: AbstractContextManager[None]) -> Any:
        inputs = inputs | self._constants
        if self._failed_recordings >= _MOST_FAILED_RECORDINGS:
            with around:
                return self._model(**inputs)
        outputs, replay = self._record(inputs=inputs, around=around)
        if isinstance(replay, str):
            self._failed_recordings += 1
        else:
            self._replay, self._failed_recordings = replay, 0
        return outputs

    def _forget_step(self) -> None:
        self._replay = None
        self._cache.reset()


def _table(rows: list[Span]) -> Tensor:
    # Dynamo would compile anew for a table that is one page wide.
    width = max(2, *(len(row.blocks) for row in rows))
    padded = [row.blocks + [0] * (width - len(row.blocks)) for row in rows]
    return torch.from_numpy(np.array(padded, np.int32))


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
