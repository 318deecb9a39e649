"""Which of our methods runs each of vLLM's layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...weights.naming import is_skipped
from .experts import ExpertsMethod, refuse_experts
from .linear import LinearMethod
from .loading import read_saved_models
from .packing import Packer
from .tables import TableMethod

read_saved_models()


def method_for(layer: nn.Module, prefix: str, settings: Any) -> Any:
    """None leaves the layer to vLLM."""
    if not isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding):
        return None
    name = prefix.strip(".")
    packer = Packer(name, settings.config, settings.is_saved)
    if settings.config.disable:
        reason: str | None = "QCOMPILE_DISABLE is set"
    elif is_skipped(
        "linear", _weights(name, settings.packed_modules_mapping), settings.config.skip
    ):
        reason = "matches skip"
    elif isinstance(layer, GateLinear):
        reason = "it is a router"
    else:
        reason = refuse_experts(layer) if isinstance(layer, RoutedExperts) else None
    if reason is not None:
        packer.leave_in_float(reason)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    if isinstance(layer, RoutedExperts):
        return ExpertsMethod(packer, layer.moe_config)
    return LinearMethod(packer) if isinstance(layer, LinearBase) else TableMethod(packer)


def _weights(name: str, joined: Mapping[str, Sequence[str]]) -> list[str]:
    """The names of a layer's weight, and of those that vLLM joined into it."""
    parent, dot, last = name.rpartition(".")
    return [f"{parent}{dot}{part}.weight" for part in (last, *joined.get(last, ()))]
