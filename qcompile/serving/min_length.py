"""transformers' minimum lengths, without their search of the whole vocabulary for each token."""

import math
from typing import Any

from torch import Tensor
from transformers import MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor


def _without(scores: Tensor, tokens: Tensor) -> Tensor:
    scores = scores.clone()
    for token in tokens.flatten().tolist():
        if 0 <= token < scores.shape[-1]:
            scores[..., token] = -math.inf
    return scores


class MinLength(MinLengthLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        is_short = input_ids.shape[-1] < self.min_length
        return _without(scores, self.eos_token_id) if is_short else scores


class MinNewTokens(MinNewTokensLengthLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        is_short = input_ids.shape[-1] - self.prompt_length_to_skip < self.min_new_tokens
        return _without(scores, self.eos_token_id) if is_short else scores


def faster(processor: Any) -> Any:
    if type(processor) is MinLengthLogitsProcessor:
        return MinLength(processor.min_length, processor.eos_token_id)
    if type(processor) is MinNewTokensLengthLogitsProcessor:
        lengths = processor.prompt_length_to_skip, processor.min_new_tokens
        return MinNewTokens(*lengths, processor.eos_token_id)
    return processor
