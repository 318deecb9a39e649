"""Gives a packed layer a float weight again, where other code must have one."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..frontend.in_place import uncompile
from ..weights.layers import PackedLayer, QuantizedEmbedding, QuantizedStack
from .transformers_internals import mark_initialized


def put_layer(model: nn.Module, path: str, layer: nn.Module) -> None:
    """In the place of a module, or of a parameter that stacks experts."""
    parent, _, name = path.rpartition(".")
    owner = model.get_submodule(parent)
    mark_initialized(layer.train(getattr(getattr(owner, name), "training", owner.training)))
    if isinstance(getattr(owner, name), nn.Parameter):
        delattr(owner, name)
    setattr(owner, name, layer)


def float_values(model: nn.Module, layer: PackedLayer) -> Tensor:
    """The weight that a float model would have in the layer's place."""
    values = layer.dequantize().to(layer.like.dtype)
    if not isinstance(layer, QuantizedStack):
        return values
    owner = next(module for module in model.modules() if layer in module.children())
    return values.mT.contiguous() if owner.is_transposed else values


def unpack_layer(model: nn.Module, layer: nn.Module) -> None:
    """Replaces a layer, and all that are tied to it, by float ones with its values."""
    if not isinstance(layer, PackedLayer) or layer not in model.modules():
        return
    with torch.inference_mode(False):
        weight = nn.Parameter(float_values(model, layer))
    mark_initialized(weight)
    for path, other in list(model.named_modules(remove_duplicate=False)):
        if isinstance(other, QuantizedStack) and other.weight is layer.weight:
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, weight)
        elif isinstance(other, PackedLayer) and other.weight is layer.weight:
            put_layer(model, path, float_layer(other, weight))


def unpack_model(model: Any) -> Any:
    """Makes it a float model that runs as written."""
    for layer in list(uncompile(model).modules()):
        unpack_layer(model, layer)
    return model


def float_layer(packed: Any, weight: nn.Parameter) -> nn.Module:
    if isinstance(packed, QuantizedEmbedding):
        return packed.in_float(weight)
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = weight, packed.bias
    return layer


def needed_in_float(model: Any, paths: list[str]) -> list[str]:
    """Of packed layers whose weight some code may read, those that a short run does not clear.

    Such code is often for a setting that is off, or for another device.
    """
    if not paths or model.main_input_name != "input_ids":
        return paths
    twin = _twin(model)
    watched = {path: _Watched(twin.get_submodule(path)) for path in paths}
    for path, watcher in watched.items():
        twin.set_submodule(path, watcher)
    try:
        _run_briefly(twin)
    except Exception:  # The input is a guess. A model that rejects it keeps all of them in float.
        return paths
    return [path for path, watcher in watched.items() if watcher.was_read or not watcher.was_called]


def _twin(model: nn.Module) -> Any:
    """A copy that a run is free to change. Its float weights are zeros that take no memory."""

    def stand_in(weight: nn.Parameter) -> nn.Parameter:
        if not weight.is_floating_point():
            return weight
        return nn.Parameter(weight.new_zeros(()).expand_as(weight))

    return copy.deepcopy(model, {id(weight): stand_in(weight) for weight in model.parameters()})


@torch.no_grad()
def _run_briefly(model: Any) -> None:
    """A prompt and a step after it, for which models often have separate code."""
    ids = torch.ones(1, 2, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": ids}
    if model.can_generate():
        model.generate(**inputs, min_new_tokens=2, max_new_tokens=2, do_sample=False)
    else:
        model(**inputs)


class _Watched(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.was_called = self.was_read = False

    def __getattr__(self, name: str) -> Any:
        if name != "weight":
            return super().__getattr__(name) if name == "layer" else getattr(self.layer, name)
        self.was_read = True
        return self.layer.dequantize().to(self.layer.like.dtype)

    def forward(self, input: Tensor) -> Any:
        self.was_called = True
        return self.layer(input)
