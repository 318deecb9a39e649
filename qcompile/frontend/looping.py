"""Runs `generate()`'s greedy search and sampling in our own loop, where that is the same."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..serving import transformers_internals as internals
from ..serving.decoding import loop
from ..serving.decoding.guessing import Experience, Guesser
from ..serving.decoding.passes import Passes, float_copy
from ..serving.decoding.search import Search
from ..serving.transformers_internals import CACHE
from ..torch_internals.dynamo import is_tracing, other_tracer
from ..weights.notes import set_note
from .forward import CompiledForward
from .recording import Recorder

_OTHER_LOOP = "generate() last ran transformers' own loop"
_NO_REPLAY = "generate() last called the model's forward for each token"
_NO_GUESSES = "generate() last did not guess ahead"


class Loop:
    """One model's."""

    def __init__(self, forward: CompiledForward, recorder: Recorder) -> None:
        self._forward, self._model = forward, forward.module
        self.recorder = recorder
        self._experience: Experience | None = None

    def note(self, outcome: str, reason: str | None) -> None:
        set_note(self._model, outcome, reason and f"{outcome}, because {reason}.")

    def before_search(self, settings: Any) -> None:
        """Leaves the note for a call that never gets to `run`."""
        reason = loop.why_not_for(self._model, settings) or "the call chose another one"
        for outcome, cause in ((_OTHER_LOOP, reason), (_NO_REPLAY, None), (_NO_GUESSES, None)):
            self.note(outcome, cause)

    def run(
        self, theirs: Callable[..., Any], input_ids: Tensor, logits_processor: Any,
        stopping_criteria: Any, generation_config: Any, synced_gpus: bool = False,
        streamer: Any = None, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """Takes the arguments of transformers' loop, `theirs`."""
        model: Any = self._model
        call = input_ids, logits_processor, stopping_criteria, generation_config
        if is_tracing() or other_tracer() is not None or self._refuses(call, synced_gpus, kwargs):
            return theirs(model, *call, synced_gpus=synced_gpus, streamer=streamer, **kwargs)
        search = Search(*call, streamer)
        cache = self._decode(search, input_ids, generation_config, kwargs)
        if streamer is not None:
            streamer.end()
        if not generation_config.return_dict_in_generate:
            return search.sequences
        results = {"scores": search.scores, "logits": search.logits, CACHE: cache}
        return internals.result_of_loop(model, sequences=search.sequences, **results)

    def _refuses(self, call: tuple[Any, ...], is_synced: bool, kwargs: dict[str, Any]) -> bool:
        ids, processors, criteria, settings = call
        reason = (
            ("the call sets synced_gpus" if is_synced else None)
            or loop.why_not_for(self._model, settings)
            or loop.why_not_on(self._model, ids, processors, criteria, settings, kwargs)
        )
        self.note(_OTHER_LOOP, reason)
        return reason is not None

    def _decode(self, search: Search, prompt: Tensor, settings: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the cache."""
        model = self._model
        outputs = internals.prefill(model, prompt, settings, kwargs)
        kwargs = internals.after_one_token(model, outputs, kwargs)
        chosen = search.extend(float_copy(outputs.logits[:, -1:]), 0)
        del outputs
        most, guesser = self._forward.config.for_device("cpu").max_draft_tokens, None
        passes = Passes(
            model, kwargs, functools.partial(self.recorder.record, search.has_callbacks)
        )
        if most != 0:
            self._experience = self._experience or Experience()
            guesser = Guesser(model, search, passes, self._experience, most)
        loop.decode(search, passes, guesser, chosen)
        self.note(_NO_REPLAY, passes.why_no_replay)
        self.note(_NO_GUESSES, None if guesser is None else guesser.refusal)
        return passes.cache
