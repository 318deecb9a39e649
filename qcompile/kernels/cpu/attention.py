"""Tiled attention with an int8 or a float query-key product."""

import copy

import torch
from torch import Tensor

from ...passes.graph.sites import AttentionSite, Heads, Pages, Scores
from ...program import eager
from ..interface import AttentionKernel, Refusal, refuse_dtype
from .native import NativeKernel


class NativeAttention(AttentionKernel, NativeKernel):
    def __init__(self, isa: str, attention_dtype: str) -> None:
        self.isa = isa
        self.name = f"cpu_attention_{attention_dtype}_{isa}"
        self.format = attention_dtype
        self.policy = {"attention_dtype": attention_dtype}

    def can_implement(self, site: AttentionSite) -> Refusal | None:
        # Wider heads' tiles would not stay in the L1 cache, and ATen's blocked product is faster.
        if (size := max(site.head_size, site.value_size)) > 512:
            return Refusal(f"needs heads of at most 512 channels, got {size}")
        return refuse_dtype(site)

    def bind(self, site: AttentionSite) -> "NativeAttention":
        bound = copy.copy(self)
        if site.cache_dtype is not None and site.cache_dtype.itemsize == 1:
            bound.policy = {**self.policy, "kv_cache_dtype": str(site.cache_dtype)}
        return bound

    def attend(
        self, query: Heads, keys: tuple[Heads, Heads] | Pages, scores: Scores, dtype: torch.dtype
    ) -> Tensor:
        return eager.attention(self.provider, self.format == "int8", query, keys, scores, dtype)
