"""Restates transformers' logits processors as the native rules of csrc/sampling/rules.h."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ..min_length import MinLength, MinNewTokens
from ..origins import is_from_a_library

Rule = dict[str, Any]


def listed(tokens: Any) -> list[int]:
    found: list[int] = torch.as_tensor(tokens, dtype=torch.long).flatten().tolist()
    return found


def _ban(tokens: Any, begin: int = 0, end: int = sys.maxsize) -> Rule:
    return {"kind": "Ban", "tokens": listed(tokens), "begin": begin, "end": end}


def _force(tokens: Any, length: int) -> Rule | None:
    forced = listed(tokens)
    is_plain = all(token >= 0 for token in forced)
    return {"kind": "Force", "tokens": forced, "length": length} if is_plain else None


def _min_length(min_length: int, eos_token_id: Tensor) -> Rule:
    return _ban(eos_token_id, end=min_length)


def _min_new_tokens(prompt_length_to_skip: int, min_new_tokens: int, eos_token_id: Tensor) -> Rule:
    return _ban(eos_token_id, end=prompt_length_to_skip + min_new_tokens)


def _penalty(
    penalty: float, prompt_ignore_length: Any, logits_indices: Any, cu_seq_lens_q: Any
) -> Rule:
    """The last two matter only to continuous batching."""
    ignored = listed(0 if prompt_ignore_length is None else prompt_ignore_length)
    return {"kind": "RepetitionPenalty", "penalty": penalty, "ignored": ignored}


def _filter(filter_value: float, min_tokens_to_keep: int, **rule: Any) -> Rule | None:
    return rule if filter_value == -math.inf and min_tokens_to_keep == 1 else None


_RULES: dict[type, Callable[..., Rule | None]] = {
    MinLength: _min_length,
    MinNewTokens: _min_new_tokens,
    transformers.MinLengthLogitsProcessor: _min_length,
    transformers.MinNewTokensLengthLogitsProcessor: _min_new_tokens,
    transformers.SuppressTokensLogitsProcessor: lambda suppress_tokens: _ban(suppress_tokens),
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda begin_suppress_tokens, begin_index: (
        _ban(begin_suppress_tokens, begin_index, begin_index + 1)
    ),
    transformers.ForcedBOSTokenLogitsProcessor: lambda bos_token_id: _force(bos_token_id, 1),
    transformers.ForcedEOSTokenLogitsProcessor: lambda max_length, eos_token_id: (
        _force(eos_token_id, max_length - 1)
    ),
    transformers.RepetitionPenaltyLogitsProcessor: _penalty,
    transformers.NoRepeatNGramLogitsProcessor: lambda ngram_size: (
        {"kind": "NoRepeatedNgram", "size": ngram_size} if ngram_size > 0 else None
    ),
    transformers.TemperatureLogitsWarper: lambda temperature: (
        {"kind": "Temperature", "temperature": float(temperature)}
    ),
    transformers.TopKLogitsWarper: lambda top_k, filter_value, min_tokens_to_keep: (
        _filter(filter_value, min_tokens_to_keep, kind="TopK", count=top_k) if top_k > 0 else None
    ),
    transformers.TopPLogitsWarper: lambda top_p, filter_value, min_tokens_to_keep: (
        _filter(filter_value, min_tokens_to_keep, kind="TopP", share=float(top_p))
    ),
    transformers.MinPLogitsWarper: lambda min_p, filter_value, min_tokens_to_keep: (
        _filter(filter_value, min_tokens_to_keep, kind="MinP", share=float(min_p))
    ),
}  # fmt: skip
"""By the processor's exact type. Each takes the processor's attributes by name."""

_ATTRIBUTES = {kind: set(inspect.signature(make).parameters) for kind, make in _RULES.items()}


def rule_for(processor: Any) -> Rule | None:
    """None if it has to run as Python, as when a new release has given it another attribute."""
    kind = type(processor)
    if kind not in _RULES or vars(processor).keys() != _ATTRIBUTES[kind]:
        return None
    return _RULES[kind](**vars(processor)) if is_from_a_library(kind.__call__) else None
