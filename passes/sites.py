"""What a kernel needs to know about a place in a graph."""

from dataclasses import dataclass
from typing import ClassVar

import torch


@dataclass(frozen=True)
class LinearSite:
    """`x @ weight.T + bias`, with a weight of [out_features, in_features]."""

    kind: ClassVar[str] = "linear"

    in_features: int
    out_features: int
    input_dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype = torch.float32
    low_rank: bool = False
    """One of the two thin matrices of an adapter such as LoRA."""


@dataclass(frozen=True)
class AttentionSite:
    """Softmax attention over heads of these sizes."""

    kind: ClassVar[str] = "attention"

    head_size: int
    value_size: int
    input_dtype: torch.dtype = torch.float32
    cache_dtype: torch.dtype | None = None
    """The type of the pages, if the keys and values come from a paged cache."""


Site = LinearSite | AttentionSite
