"""Speculative decoding without a draft model: guessed tokens ride along in a pass, as a chain.

Each token is chosen as it would be without guesses, from logits that have the same bits. A guess
only decides whether the next position's logits are there already.
"""

import weakref
from time import perf_counter
from typing import Any

import torch

from ...kernels.cpu import native
from ...program.steps.attention import LONGEST_CHAIN
from ...torch_internals.tensors import address
from ..origins import why_no_trial
from .passes import NoChain, Passes, Replay
from .search import Search

_MOST_GUESSES = LONGEST_CHAIN - 2
"""With the token before them, they fill whole tiles of the linear kernels."""
_LASTING_CONTEXTS = 2**15
_TRIAL_TOKENS = 3


class Experience:
    """What one model keeps between calls. No context in it is longer than one token."""

    def __init__(self) -> None:
        self._sampling = native.module().sampling
        self.followers = self._sampling.FollowerTable(_LASTING_CONTEXTS)
        self.refusals: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        """For each graph that has had its trial, why it failed."""
        self._costs: dict[tuple[int, int], Any] = {}

    def costs(self, length: int) -> Any:
        """A guess costs more where attention is much of the work."""
        key = torch.get_num_threads(), (length // 512).bit_length()
        return self._costs.setdefault(key, self._sampling.PassCosts(_MOST_GUESSES))


class Guesser:
    """Runs the passes of one call, with guesses once it has only one row."""

    def __init__(
        self, model: Any, search: Search, passes: Passes, experience: Experience, most: int | None
    ) -> None:
        self._model, self._search, self._passes = model, search, passes
        self._experience = experience
        self._most = _MOST_GUESSES if most is None else min(most, _MOST_GUESSES)
        self._drafts: Any = None
        self._approved: Replay | None = None
        self._longest_text = 0
        """With its guesses."""
        self.refusal: str | None = None

    def take(self, token: int) -> list[int]:
        """Runs one pass after the token, and takes the tokens that it gives. Returns the last."""
        search, passes, guesses = self._search, self._passes, []
        if passes.can_replay() and (passes.latest is self._approved or self._approve(token)):
            guesses = self._drafts.guess(self._longest_text - search.length)
        start = perf_counter()
        try:
            logits = passes.run(torch.tensor([[token, *guesses]], device="cpu"))
        except (IndexError, NoChain) as error:
            if not guesses:
                raise
            # The text may end before the position that the model has no embedding for.
            self._stop(error)
            return self.take(token)
        seconds = perf_counter() - start if passes.was_replayed else None
        if guesses:
            passes.move(-len(guesses))
        taken = search.extend(logits, 0)
        for position, guess in enumerate(guesses, 1):
            if search.is_over or taken[-1] != guess:
                break
            # A callback that changes the model outdates the rest of the chain.
            if search.has_callbacks and not passes.can_replay():
                break
            passes.move(1)
            taken += search.extend(logits, position)
        if self._drafts is not None:
            self._drafts.learn(address(logits), *logits.shape[1:], taken, seconds)
        return taken[-1:]

    def _stop(self, reason: object) -> None:
        self.refusal, self._drafts, self._approved = str(reason), None, None

    def _approve(self, token: int) -> bool:
        replay, refusals = self._passes.latest, self._experience.refusals
        if self.refusal is not None or self._passes.room < _TRIAL_TOKENS:
            return False
        try:
            if replay.why_no_chain is not None:
                raise NoChain(replay.why_no_chain)
            if replay.graph not in refusals:
                refusals[replay.graph] = why_no_trial(self._model) or self._trial(token)
            if (reason := refusals[replay.graph]) is not None:
                raise NoChain(reason)
        except (IndexError, NoChain) as error:
            self._stop(error)
            return False
        search = self._search
        # The token before the guesses takes room too, and the text's last one needs no pass.
        self._longest_text = search.length + search.tokens_left(self._passes.room) - 1
        self._approved = replay
        if self._drafts is None:
            self._start()
        return True

    def _trial(self, token: int) -> str | None:
        """Shows that no token sees those after it, and that the kernels keep their promise."""
        passes, start = self._passes, self._passes.done
        ids = torch.tensor([[token, *range(1, _TRIAL_TOKENS)]], device="cpu")
        try:
            chain = passes.run(ids)
            passes.move(-_TRIAL_TOKENS)
            alone = torch.cat([passes.run(one.clone()) for one in ids.split(1, dim=1)], dim=1)
        finally:
            passes.move(start - passes.done)
        is_same = torch.equal(chain.view(torch.int32), alone.view(torch.int32))
        return None if is_same else "a token has other logits in a chain than alone"

    def _start(self) -> None:
        search, experience = self._search, self._experience
        text = search.tokens[search.rows[0], : search.length].tolist()
        costs, ends = experience.costs(search.length), list(search.end_tokens)
        self._drafts = native.module().sampling.Drafts(
            search.scans, experience.followers, costs, text, ends, self._most
        )
