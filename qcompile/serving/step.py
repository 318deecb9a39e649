"""One call's view of a paged cache, with nothing in it that Dynamo cannot trace."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..messages import require
from ..torch_internals.dynamo import alike_for_each_layer

require("transformers", "qcompile.KVCache")
from transformers import Cache  # noqa: E402


class Pool(NamedTuple):
    """The tensors of `formats.pages`."""

    pages: Tensor
    scales: Tensor | None
    table: Tensor


@alike_for_each_layer
def _append_and_read(
    layer: int, pool: tuple[Any, ...], keys: Tensor, values: Tensor, total: int, /
) -> tuple[Tensor, Tensor]:
    torch.ops.qcompile.cache_append(*pool, layer, keys, values)
    keys, values = torch.ops.qcompile.cache_read(*pool, layer, total, values.dtype)
    return keys, values


class Step(Cache):
    """Adds `new` tokens to each sequence, which brings the longest to `total`."""

    def __init__(self, pool: Pool, lengths: Tensor, total: int, new: int) -> None:
        super().__init__(layers=[])
        self.pages, self.scales, self.table = pool
        self.lengths, self.total, self.new = lengths, total, new
        self.written: tuple[int, ...] = ()
        self.keep: Tensor | None = None
        """The keys that are no padding, if the step makes the model's mask."""

    def mask(self) -> Any:
        return torch.ops.qcompile.causal_mask(self.lengths, self.new, self.keep)

    def __len__(self) -> int:
        return self.pages.shape[1]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        pool = self.pages, self.scales, self.table, self.lengths
        states = _append_and_read(layer_idx, pool, key_states, value_states, self.total)
        self.written += (layer_idx,)
        return states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.total if layer_idx in self.written else self.total - self.new

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.total, 0
