"""All that transformers' loop does with a position's logits, in its order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import EosTokenCriteria, LogitsProcessorList, MaxLengthCriteria

from ...kernels.cpu import native
from ...torch_internals.tensors import address
from ..origins import is_from_a_library
from ..transformers_internals import pad_token
from .rules import listed, rule_for

_FIRST_ROOM = 256


def _exactly(kind: type, criteria: list[Any]) -> list[Any]:
    return [x for x in criteria if type(x) is kind] if is_from_a_library(kind.__call__) else []


def pads_finished_rows(criteria: list[Any]) -> bool:
    """Otherwise a finished row gets tokens as before, until all have finished."""
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)


class Search:
    """Greedy or sampling. A callback is a streamer, or a processor or criterion in Python."""

    def __init__(
        self, prompt: Tensor, processors: Any, criteria: Any, settings: Any, streamer: Any
    ) -> None:
        self.scans = native.fastest().scans
        self._sampling = native.module().sampling
        self.length = prompt.shape[1]
        self.rows = list(range(len(prompt)))
        """Those that the logits are for."""
        self.finished: set[int] = set()
        self.is_over = False
        self._hold(F.pad(prompt.long(), (0, _FIRST_ROOM)))
        self._processors, self._streamer = list(processors), streamer
        self._ends = _exactly(EosTokenCriteria, criteria)
        self._lengths = _exactly(MaxLengthCriteria, criteria)
        self._criteria = [
            x for x in criteria if type(x) not in map(type, self._ends + self._lengths)
        ]
        self.pad_token = pad_token(settings) if pads_finished_rows(criteria) else None
        self._seed = int(torch.randint(2**62, (), device="cpu")) if settings.do_sample else None
        returns = settings.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returns and settings.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returns and settings.output_logits else None
        self._no_rules = self._sampling.Rules([])
        self._read_settings()
        in_python = None in map(rule_for, self._processors)
        self.has_callbacks = in_python or bool(self._criteria) or streamer is not None

    def _hold(self, tokens: Tensor) -> None:
        self.tokens = tokens.contiguous()
        """Has room beyond `length`."""
        place = address(self.tokens), self.tokens.shape[1]
        self._texts = self._sampling.Texts(self.scans, *place, self.rows)

    def _read_settings(self) -> None:
        """A callback may change them, such as a processor's temperature."""
        self.end_tokens = {token for x in self._ends for token in listed(x.eos_token_id)}
        rules = list(map(rule_for, self._processors))
        self.shows_scores = None in rules or self.scores is not None or self.logits is not None
        self._rules = self._no_rules if self.shows_scores else self._sampling.Rules(rules)

    @property
    def sequences(self) -> Tensor:
        return self.tokens[:, : self.length].clone(memory_format=torch.contiguous_format)

    def tokens_left(self, most: int) -> int:
        for criterion in self._lengths:
            most = min(most, criterion.max_length - self.length)
        return most

    def drop_finished_rows(self) -> list[int]:
        """Returns where the others were among the rows."""
        kept = [place for place, row in enumerate(self.rows) if row not in self.finished]
        self.rows = [self.rows[place] for place in kept]
        self._hold(self.tokens)
        return kept

    def extend(self, logits: Tensor, position: int) -> list[int]:
        """Adds a token to each row, and returns those of `rows`.

        `logits` is contiguous float32 of [row, position, vocabulary], and may be overwritten.
        """
        length = self.length
        if length == self.tokens.shape[1]:
            self._hold(F.pad(self.tokens, (0, length)))
        if self.has_callbacks:
            self._read_settings()
        if self.shows_scores:
            logits, position = self._scores(logits[:, position])[:, None], 0
        _, positions, size = logits.shape
        scores = address(logits) + position * size * logits.itemsize, positions * size, size
        chosen: list[int] = self._texts.choose(self._rules, length, *scores, self._seed)
        if self.finished and self.pad_token is not None:
            self.tokens[list(self.finished), length] = self.pad_token
            chosen = self.tokens[self.rows, length].tolist()
        self.length += 1
        if not self.end_tokens.isdisjoint(chosen):
            pairs = zip(self.rows, chosen, strict=True)
            self.finished.update(row for row, token in pairs if token in self.end_tokens)
            self.is_over = len(self.finished) == len(self.tokens)
        for criterion in self._lengths:
            # It warns of a text that is longer than the model's own limit.
            if length >= (criterion.max_position_embeddings or length + 1):
                criterion(self.tokens[:, : self.length], self.scores)
            self.is_over |= self.length >= criterion.max_length
        if self._criteria:
            self._ask_criteria()
            chosen = self.tokens[self.rows, length].tolist()
        if self._streamer is not None:
            self._streamer.put(self.tokens[:, length].clone(memory_format=torch.contiguous_format))
        return chosen

    def _scores(self, logits: Tensor) -> Tensor:
        """Every stage gets tensors that it may keep, as in transformers' loop."""
        logits = logits.clone(memory_format=torch.contiguous_format)
        scores: Any = logits
        sequences: Any = self.sequences
        for processor in self._processors:
            if (rule := rule_for(processor)) is None:
                scores = LogitsProcessorList([processor])(sequences, scores)
                self.tokens[:, : self.length] = sequences
            else:
                scores = self._for_native_code(scores)
                place = address(scores), scores.shape[1], scores.shape[1]
                self._texts.process(self._sampling.Rules([rule]), self.length, *place)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return self._for_native_code(scores)

    def _for_native_code(self, scores: Any) -> Tensor:
        shape = tuple(scores.shape) if isinstance(scores, Tensor) else ()
        if len(shape) != 2 or shape[0] != len(self.rows) or not shape[1]:
            raise ValueError(
                f"a logits processor must return scores of shape ({len(self.rows)}, vocabulary), "
                f"got {shape or type(scores).__name__}"
            )
        return torch.empty(shape, dtype=torch.float32, device="cpu").copy_(scores)

    def _ask_criteria(self) -> None:
        sequences = self.sequences
        is_done = sequences.new_zeros(len(sequences), dtype=torch.bool)
        for criterion in self._criteria:
            is_done = is_done | criterion(sequences, self.scores)
        self.tokens[:, : self.length] = sequences
        self.finished.update(is_done.nonzero()[:, -1].tolist())
        self.is_over |= len(self.finished) == len(sequences)
