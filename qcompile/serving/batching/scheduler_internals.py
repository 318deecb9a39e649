"""Every use of the private parts of transformers' continuous batching.

tests/test_batching.py pins them. The scheduler still decides what runs, and which blocks each
request holds. What is replaced is the memory behind the blocks, and the step.
"""

import contextlib
import copy
import functools
import gc
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.cpu import native
from ..page_store import PAGE_SIZE
from ..transformers_internals import BATCHING_MANAGER, MEMORY_REPORT
from . import sampling
from .packing import Packer, Span

Chooser = Callable[[Tensor, int], tuple[int, bool]]
"""Gives a request's next token, and whether that is its last.

It takes the batch's logits, as contiguous float32 of [1, request, vocabulary], and its own place.
"""

_Manager: Any = BATCHING_MANAGER.find() or object
_LONGEST_RUN = 0.05
"""In seconds, without the scheduler. A stream's tokens, a pause and a stop wait for its end."""


class _Chosen(NamedTuple):
    tokens: list[int]
    logprobs: Tensor | None


def why_not_taken_over(settings: Any) -> str | None:
    if settings is not None and (
        settings.varlen_compile_config
        or settings.decode_compile_config
        or settings.default_compile_level
    ):
        return "the batching config has transformers compile each step"
    return None


def why_not_this_release() -> str | None:
    steps = "_get_batch_processor", "_build_cache_and_batch_processor", "_generation_step"
    missing = [name for name in steps if not hasattr(_Manager, name)]
    return f"transformers' scheduler lacks {missing[0]}" if missing else None


def is_new(manager: Any) -> bool:
    """transformers may also hand out a manager that it kept from an earlier call."""
    return type(manager) is _Manager and manager.batch_processor is None


def take_over(manager: Any, packer: Packer) -> None:
    manager.__class__ = PackedManager
    manager.packer, manager.choosers = packer, {}


class PackedManager(_Manager):  # type: ignore[misc]
    packer: Packer
    choosers: dict[str, Chooser]
    """By request. One takes the place of the manager's processors and sampling."""
    batch_processor: Any
    bytes_kept_ready = 0
    """So much of the free pages gets its memory while no request waits for the faults."""

    def _get_batch_processor(self) -> Any:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        settings = self.continuous_batching_config
        tokens = self._room(settings)
        if settings.page_size > PAGE_SIZE or settings.page_size % 16:
            settings.page_size = PAGE_SIZE
        settings.num_blocks, settings.num_sectors = -(-tokens // settings.page_size), None
        # A request that loses its blocks is computed again, to the same bits.
        settings.cpu_offload_space, settings.use_async_batching = 0.0, False
        settings.use_cuda_graph, settings.max_blocks_per_request = (False, False), 0
        processor = self._processor_without_memory(settings)
        cache, scheduler = processor.cache, processor.scheduler
        (allocator,) = cache.cache_allocators.values()
        blocks = cache.cache_tensor.numel() // allocator.bytes_per_block
        self.packer.reserve(blocks, settings.page_size)
        # The scheduler takes from this list's end, and recycled memory is at the pages' start.
        cache.pool.free_sectors.reverse()
        allocator.copy_blocks = self.packer.copy_blocks
        cache.extend_read_and_write_indices = lambda *_: None
        if cache.use_prefix_sharing:
            cache.mark_complete_blocks = functools.partial(_keep_for_sharing, allocator)
            scheduler._get_waiting_candidates = functools.partial(_not_waiting_on_others, scheduler)
        self._allocator = allocator
        self._seed = int(torch.randint(2**62, ())) if processor.do_sample else None
        return processor

    def _room(self, settings: Any) -> int:
        """In tokens. A sector is an amount of memory: that of a block in the model's dtype."""
        if settings.num_sectors is not None:
            size = settings.num_sectors * settings.page_size * self.packer.float_bytes_per_token
        elif settings.num_blocks is not None:
            return int(settings.num_blocks * settings.page_size)
        else:
            _, total, *taken = MEMORY_REPORT.find()()
            size = (total - max(taken)) * settings.max_memory_percent
        return int(size // self.packer.bytes_per_token)

    def _processor_without_memory(self, settings: Any) -> Any:
        """One for a model that caches a single number for each token, and needs no mask."""
        config = SimpleNamespace(num_hidden_layers=1, _attn_implementation="qcompile")
        twin = copy.copy(self)
        twin.model = SimpleNamespace(
            config=SimpleNamespace(get_text_config=lambda: config),
            device=self.model.device,
            dtype=torch.float32,
        )
        cached = torch.Size([1, 1, 1, 1]), torch.float32, self.model.device
        return twin._build_cache_and_batch_processor({0: [cached, cached]}, settings)

    def _generation_loop_body(self, batch_processor: Any, *args: Any, **kwargs: Any) -> Any:
        if self.bytes_kept_ready and not batch_processor.has_pending_requests():
            taken = 1 - batch_processor.cache.compute_free_capacity()
            for _ in self.packer.fault_in(taken, self.bytes_kept_ready):
                if not self.input_queue.empty():
                    break
        return super()._generation_loop_body(batch_processor, *args, **kwargs)

    @torch.no_grad()
    def _generation_step(self) -> None:
        io, states, ending = self.batch_processor.inputs_and_outputs, [], []
        tokens, taken = io.input_ids[: io.total_seqlen_q].tolist(), 0
        spans: list[Span] = []
        for request in io.requests_in_batch:
            state, count = request.state, request.query_length
            if request.has_new_token:
                states.append(state)
                ending.append(len(spans))
            if count:
                blocks = self._allocator.block_table[state.request_id]
                start = state.position_offset - count
                spans.append(Span(tokens[taken : taken + count], start, blocks))
            taken += count
        deadline = time.monotonic() + _LONGEST_RUN
        logits = self.packer.run(spans) if spans else None
        if logits is None or not states:
            return
        if len(states) < len(spans):
            chosen = self._choose(states, [spans[row] for row in ending], logits[ending])
        else:
            chosen = self._run_on(states, spans, self._choose(states, spans, logits), deadline)
        io.output_ids.numpy()[0, : len(states)] = chosen.tokens
        if chosen.logprobs is not None:
            io.output_ids[1, : len(states)] = chosen.logprobs.view(torch.int32)

    def _run_on(
        self, states: list[Any], spans: list[Span], chosen: _Chosen, deadline: float
    ) -> _Chosen:
        """Decodes for as long as the scheduler would have nothing to decide."""
        cache, size = self.batch_processor.cache, self._allocator.tokens_per_page
        while (
            all(map(self._just_goes_on, states, chosen.tokens))
            and self.input_queue.empty()
            and time.monotonic() < deadline
            and all(
                cache.can_store_request_tokens(x, 1)
                for x in states
                if x.position_offset % size == 0
            )
        ):
            for row, (state, token) in enumerate(zip(states, chosen.tokens, strict=True)):
                if (state.position_offset + 1) % size == 0:
                    self._note_full_page(state)
                logprob = None if chosen.logprobs is None else float(chosen.logprobs[row])
                state.update_and_check_completion(token, logprob)
                spans[row] = Span([token], state.position_offset, spans[row].blocks)
                state.position_offset += 1
            chosen = self._choose(states, spans, self.packer.run(spans, follows_at_once=True))
        return chosen

    def _note_full_page(self, state: Any) -> None:
        """For the one that the next token fills. The scheduler shares it from its next turn on."""
        processor = self.batch_processor
        (request,) = (x for x in processor.inputs_and_outputs.requests_in_batch if x.state is state)
        for name, count in processor.cache.count_new_complete_blocks(state, 1).items():
            request.complete_blocks[name] = request.complete_blocks.get(name, 0) + count

    def _just_goes_on(self, state: Any, token: int) -> bool:
        """Whether the token is not the first or the last.

        Only the server reads a stream whose outputs may have several new tokens.
        """
        return bool(
            0 < state.generated_len() < state._new_tokens_limit - 1
            and token not in state._eos_token_ids
            and (not state.streaming or state.request_id in self.choosers)
        )

    def _choose(self, states: list[Any], spans: list[Span], logits: Tensor) -> _Chosen:
        io, scores = self.batch_processor.inputs_and_outputs, logits.float()
        choosers = [self.choosers.get(state.request_id) for state in states]
        by_request = scores.contiguous()[None] if any(choosers) else scores
        chosen = [0] * len(states)
        if None in choosers:
            if self.logit_processor.do_processing:
                arguments = io.get_model_kwargs()["logits_processor_args"]
                last_tokens = torch.tensor([span.tokens[-1] for span in spans])
                scores = self.logit_processor(last_tokens, scores.clone(), arguments)
            if self._seed is None:
                chosen = sampling.best(scores)
            else:
                seeds = [f"{self._seed} {x.request_id} {x.position_offset}" for x in states]
                chosen = sampling.drawn(scores, seeds)
        for row, (state, choose) in enumerate(zip(states, choosers, strict=True)):
            if choose is not None:
                chosen[row], is_last = choose(by_request, row)
                if is_last:
                    state._new_tokens_limit = state.generated_len() + 1
        if not io.return_logprobs:
            return _Chosen(chosen, None)
        return _Chosen(chosen, scores.log_softmax(-1)[range(len(chosen)), chosen])

    def start(self) -> None:
        # The loop's thread gets OpenMP threads of its own. With the caller's there would be more
        # than cores, and GCC's runtime would then put them to sleep after each call.
        native.module().release_threads()
        super().start()

    def join(self, *args: Any, **kwargs: Any) -> None:
        # An idle loop would see that it is to stop only after its wait of 0.1 s.
        self._wake_up_loop.set()
        super().join(*args, **kwargs)

    def stop(self, *args: Any, **kwargs: Any) -> None:
        with _without_full_collection():
            super().stop(*args, **kwargs)
        if self.batch_processor is None and not self.is_running():
            self.packer.release()


@contextlib.contextmanager
def _without_full_collection() -> Iterator[None]:
    """transformers collects all garbage to free its cache, which takes tenths of a second."""
    if gc.get_freeze_count():
        yield
        return
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _keep_for_sharing(allocator: Any, state: Any, complete_blocks: dict[str, int]) -> None:
    """Also the blocks of a request that ends with its first token, which transformers drops."""
    for count in (complete_blocks or {}).values():
        tokens = state.initial_tokens + state.generated_tokens
        allocator.mark_complete_blocks(state.request_id, tokens, count)


def _not_waiting_on_others(scheduler: Any) -> list[Any]:
    """Holds back a request whose next block another is about to compute, for it to share."""
    waiting = type(scheduler)._get_waiting_candidates(scheduler)
    (allocator,) = scheduler.cache.cache_allocators.values()
    size, budget = allocator.tokens_per_page, scheduler.cache.max_batch_tokens

    def through_next_block(state: Any, known: int) -> tuple[int, ...]:
        return tuple(state.initial_tokens[: (known // size + 1) * size])

    active = scheduler.active_requests.values() if waiting else ()
    coming = {
        through_next_block(state, state.position_offset)
        for state in active
        if state.remaining_prefill_tokens
    }
    ready: list[Any] = []
    for place, state in enumerate(waiting):
        if budget <= 0:
            return [*ready, *waiting[place:]]
        known = size * len(allocator.match_prefix_blocks(state.initial_tokens))
        prefix = through_next_block(state, known)
        if prefix not in coming or len(prefix) == len(state.initial_tokens):
            coming.add(prefix)
            ready.append(state)
            budget -= len(state.initial_tokens) - known
    return ready
