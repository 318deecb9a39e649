"""An MoE's experts. vLLM routes the tokens, and runs any shared experts as linear layers."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from ...weights.experts import run_experts
from ...weights.layers import QuantizedStack
from .layerwise import loading_lazily, take_new_weights
from .packing import Packer

_GATES = {
    "silu": SiluAndMul,
    "gelu": GeluAndMul,
    "gelu_tanh": functools.partial(GeluAndMul, "tanh"),
    "swigluoai": SwigluOAIAndMul,
}
_STACKS = {"gate_up_proj": "w13", "down_proj": "w2"}
"""From transformers' names to vLLM's."""


def refuse_experts(layer: Any) -> str | None:
    if layer.activation.value not in _GATES:
        return f"its activation is {layer.activation.value}"
    if (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta) != (None, None, None):
        return "its activation has parameters"
    return None


def _loader_of_packed(expert_map: Tensor | None) -> Callable[..., bool]:
    """A rank packs its experts once it has them all, and is still offered those of other ranks."""

    def load(
        param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int,
        return_success: bool = False,
    ) -> bool:  # fmt: skip
        if expert_map is None or expert_map[expert_id] >= 0:
            raise RuntimeError(f"{weight_name} is packed; send new weights with reload_weights")
        return False

    return load


class ExpertsMethod(UnquantizedFusedMoEMethod):
    uses_meta_device = True
    supports_eplb = False

    def __init__(self, packer: Packer, moe: Any) -> None:
        super().__init__(moe)
        self.packer, self.supports_pre_processed_weights = packer, False
        self._gate = _GATES[moe.activation.value]().forward_native
        self._experts: SimpleNamespace | None = None

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        with loading_lazily(layer):
            super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not take_new_weights(layer):
            return
        is_first, names = self.packer.count_load(), [f"{x}_weight" for x in _STACKS.values()]
        packed = self.packer.pack([getattr(layer, name).data for name in names])
        for name, stack in zip(names, packed, strict=False):
            setattr(layer, name, nn.Parameter(stack, requires_grad=False))
            getattr(layer, name).weight_loader = _loader_of_packed(layer.expert_map)
        if not packed:
            super().process_weights_after_loading(layer)
        elif is_first:
            # vLLM copies later weights into these parameters.
            self._experts = self._described(layer)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        if self._experts is None:
            return super().apply(layer, x, topk_weights, topk_ids, *args, **kwargs)
        if layer.apply_router_weight_on_input:
            # Each token then has one expert.
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        chosen = topk_ids.long()
        if layer.expert_map is not None:
            # Another rank's expert is -1. One past the last is not computed, but has no bias.
            chosen, nobody = layer.expert_map[chosen].long(), self._experts.num_experts
            topk_weights = topk_weights.masked_fill(chosen < 0, 0)
            chosen = chosen.masked_fill(chosen < 0, 0 if self.moe.has_bias else nobody)
        return run_experts(self._experts, x, chosen, topk_weights)

    def _described(self, layer: Any) -> SimpleNamespace:
        """As transformers' experts interface has them."""
        members: dict[str, Any] = {}
        for (name, theirs), kernel in zip(_STACKS.items(), self.packer.kernels, strict=True):
            packed, scheme = getattr(layer, f"{theirs}_weight"), kernel.activation_scheme
            members[name] = QuantizedStack(packed, kernel.layout, scheme, layer.params_dtype)
            members[f"{name}_bias"] = getattr(layer, f"{theirs}_bias", None)
        return SimpleNamespace(
            num_experts=len(layer.w2_weight), has_gate=True, has_bias=self.moe.has_bias,
            _apply_gate=self._gate, **members,
        )  # fmt: skip
