"""The output layer, and embeddings, which some models use as theirs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from ...torch_internals.tensors import version
from ...weights.watch import content_hash
from . import products
from .packing import Packer


class TableMethod(UnquantizedEmbeddingMethod):
    """Keeps the float weight, as vLLM does, and a packed copy for products.

    vLLM tells a tied output layer nothing when its embedding is updated. So after an update of any
    layer, the next product checks whether the weight has changed.
    """

    supports_pre_processed_weights = False

    def __init__(self, packer: Packer) -> None:
        self.packer = packer
        self._packed: list[Tensor] = []
        self._state: tuple[int, ...] = ()
        self._checksum = ""

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        if type(embed_tokens.quant_method) is UnquantizedEmbeddingMethod:
            # The model gave it no method of ours, which would count its updates.
            embed_tokens.quant_method = TableMethod(self.packer.for_layer(embed_tokens.prefix))
        return super().tie_weights(layer, embed_tokens)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not isinstance(layer, ParallelLMHead):
            self.packer.saved = None
        if self.packer.count_load() and isinstance(layer, ParallelLMHead):
            self._current(layer.weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # A graph would keep the copy that it was traced with. vLLM computes logits outside it.
        if torch.compiler.is_compiling() or not (packed := self._current(layer.weight)):
            return F.linear(x, layer.weight, bias)
        return products.multiply(x, packed, bias, len(layer.weight), self._key)

    def _current(self, weight: Tensor) -> list[Tensor]:
        state = Packer.updates, id(weight), 0 if weight.is_inference() else version(weight)
        if state != self._state:
            if (checksum := content_hash(weight)) != self._checksum:
                self._packed = self.packer.pack([weight.data], is_output_layer=True)
                self._key = products.key_for(self.packer.kernels)
            self._state, self._checksum, self.packer.saved = state, checksum, None
        return self._packed
