"""Runs the model on the next tokens: by its `forward`, or by replaying such a call."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ...torch_internals.dynamo import forward_hooks
from ..cache import own_cache
from ..origins import why_no_trial
from ..page_store import PageStore
from ..step import Pool
from ..transformers_internals import CACHE
from .inputs import Inputs


class Replay(Protocol):
    """Repeats one call of the model on other tokens."""

    graph: Any
    """Stands for the graph that it runs, and can be weakly referred to."""
    store: PageStore
    capacity: int
    """The most tokens that the cache can hold as it is."""

    @property
    def why_no_chain(self) -> str | None:
        """Why a token might get other logits in a chain than alone."""

    def is_current(self, thoroughly: bool = False) -> bool:
        """Whether the model is as it was, so that the call would do the same.

        Ask `thoroughly` where another thread may count on its change to hold from this pass on.
        """

    def run(self, ids: Tensor, skipped: int) -> Tensor | None:
        """The logits, or None if the graph does not fit. `skipped` counts from the first call."""

    def run_on(
        self, pool: Pool, lengths: Tensor, changed: dict[str, Any], wanted: int
    ) -> Tensor | None:
        """As `run`, on any sequences. The caller makes their tokens, mask and positions.

        It reads the logits of the first `wanted`, so the result may leave out the others.
        """


class NoChain(Exception):
    """Says why several tokens cannot run in one pass. The cache is as it was."""


Record = Callable[[dict[str, Any], bool], tuple[Any, Replay | str]]
"""Calls the model. Gives its outputs, and a way to repeat the call or the reason for none.

The flag marks a chain, which is not worth a trace, and raises `NoChain` if no graph fits.
"""

_MOST_FAILED_RECORDINGS = 4
"""In a row. Each costs about a millisecond, and a model that has hooks will keep them."""


def float_copy(logits: Tensor) -> Tensor:
    return logits.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


class Passes:
    def __init__(self, model: Any, kwargs: dict[str, Any], record: Record) -> None:
        """`kwargs` are those that `generate()` keeps, once it has run the prompt."""
        self._model, self._record = model, record
        self._inputs = Inputs(model.config, kwargs)
        self._replays: list[tuple[Replay, int]] = []
        """Each with the count of tokens that came before its call."""
        self.latest: Replay
        """That of the last pass, while `can_replay`."""
        self._prompt_length = 0
        """In the cache, which a callback may crop."""
        self._failed_recordings = 0
        self.done = 0
        """How many tokens have run since the prompt."""
        self.why_no_replay: str | None = None
        self.was_replayed = False
        """Of the last pass."""

    @property
    def cache(self) -> Any:
        return self._inputs.kwargs[CACHE]

    @property
    def room(self) -> int:
        """How many tokens the cache can take as it is."""
        return self.latest.capacity - self.latest.store.length

    def can_replay(self) -> bool:
        """Looks at the model. Ask before each pass, and after any code that may have changed it."""
        if not self._replays:
            return False
        if self.latest.store.length - self.done == self._prompt_length and self.latest.is_current():
            return True
        self._replays = []
        self._failed_recordings += 1
        return False

    def run(self, ids: Tensor) -> Tensor:
        """Adds tokens to the cache, and returns their logits as contiguous float32."""
        count, logits = ids.shape[1], None
        for replay, start in self._replays:
            is_current = replay is self.latest or replay.is_current()
            if is_current and (logits := replay.run(ids, self.done - start)) is not None:
                self.latest, self._failed_recordings = replay, 0
                break
        self.was_replayed = logits is not None
        if logits is None:
            logits = float_copy(self._call(ids).logits[:, -count:])
        self.done += count
        if count > 1 and (reason := self.why_no_replay or self.latest.why_no_chain):
            self.move(-count)
            raise NoChain(reason)
        return logits.contiguous() if logits.dtype is torch.float32 else float_copy(logits)

    def _call(self, ids: Tensor) -> Any:
        count, prepare = ids.shape[1], self._model.prepare_inputs_for_generation
        inputs = prepare(ids, next_sequence_length=count, **self._inputs.after(self.done, count))
        if count == 1 and self._failed_recordings >= _MOST_FAILED_RECORDINGS:
            outputs = self._model(**inputs, return_dict=True)
        else:
            outputs, replay = self._record(inputs | {"return_dict": True}, count > 1)
            self.why_no_replay = replay if isinstance(replay, str) else None
            if isinstance(replay, str):
                self._replays = []
                self._failed_recordings += 1
            else:
                self.latest, self._prompt_length = replay, replay.store.length - count - self.done
                self._replays.insert(0, (replay, self.done))
        self._inputs.kwargs[CACHE] = outputs.get(CACHE, self.cache)
        return outputs

    def move(self, tokens: int) -> None:
        """Hides the last tokens of a chain from the cache, or with a positive count shows them."""
        self.latest.store.length += tokens
        self.done += tokens

    def can_drop_rows(self) -> bool:
        """Whether nobody would see the rows go, and the others' results do not depend on them."""
        return (
            getattr(own_cache(self.cache), "is_temporary", False)
            and not forward_hooks(torch.nn.ModuleList([self._model]))
            and self._inputs.of_rows(torch.arange(0, device="cpu")) is not None
            and why_no_trial(self._model) is None
        )

    def keep_rows(self, places: list[int]) -> None:
        rows = torch.tensor(places, device="cpu")
        inputs = self._inputs.of_rows(rows)
        assert inputs is not None
        self.cache.batch_select_indices(rows)
        self._inputs, self._replays = inputs, []
