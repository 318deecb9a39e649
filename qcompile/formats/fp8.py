"""FP8 (e4m3) codes, which an input is rounded to as well."""

import torch
from torch import Tensor

from .format import CodeType, Format
from .groups import step_for

LARGEST = 448.0


class Fp8(CodeType):
    name = "fp8"
    dtype = torch.float8_e4m3fn
    label = "fp8{}"
    weight_dtype = "fp8"
    aliases = ("fp8_e4m3", "float8_e4m3fn")
    group_multiple = 128

    def round_groups(self, groups: Tensor, format: Format) -> tuple[Tensor, Tensor, None]:
        return *self.round_spans(groups), None

    def activation_span(self, format: Format) -> int:
        return self.group_multiple

    def round_spans(self, spans: Tensor) -> tuple[Tensor, Tensor]:
        scales = step_for(spans, LARGEST)
        return (spans * scales.reciprocal()).clamp(-LARGEST, LARGEST).to(self.dtype), scales

    def to_words(self, codes: Tensor) -> Tensor:
        """Swaps the middle codes, so that a word's even and its odd bytes are each a pair."""
        return torch.unflatten(codes, 1, (-1, 4))[..., [0, 2, 1, 3]].flatten(1)

    def from_words(self, words: Tensor) -> Tensor:
        return self.to_words(words)
