"""What a model gives to a checkpoint of any format."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from ..config import Config
from ..formats import packing
from ..formats.format import Layout, Quantized
from ..weights.calibrated import Calibration
from ..weights.layers import QuantizedEmbedding, QuantizedLinear
from ..weights.linear_layers import LinearLayer, linear_layers
from ..weights.module_formats import chosen_layouts


def packed_layers(model: nn.Module) -> Iterator[tuple[str, Quantized]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLinear):
            yield path, packing.unpack(module.weight.detach().cpu(), module.layout)


def layers_to_round(model: nn.Module, config: Config) -> Iterator[tuple[str, LinearLayer, Layout]]:
    layers = linear_layers(model)
    for path, layout in chosen_layouts(model, layers, config).items():
        yield path, layers[path], layout


def calibrated_weight(layer: LinearLayer, layout: Layout) -> Quantized | None:
    known = Calibration.of(layer.module)
    if known is None or known.layout != layout or not known.applies(layer.weight):
        return None
    return packing.unpack(known.packed.cpu(), layout)


def float_state(model: nn.Module, quantized: Collection[str]) -> dict[str, Tensor]:
    """Without the quantized weights, the plain embeddings tied to them, and second names."""
    state = model.state_dict(keep_vars=True)
    packed = {id(state.pop(f"{path}.weight")) for path in quantized}
    kept: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in state.items():
        holder: Any = model.get_submodule(name.rpartition(".")[0])
        reads_packed = type(holder) is nn.Embedding or not tensor.is_floating_point()
        if id(tensor) in kept or (id(tensor) in packed and reads_packed):
            continue
        # A part of a model may have the embedding without the layer that it is tied to.
        is_table = isinstance(holder, QuantizedEmbedding)
        values = holder.dequantize().to(holder.like.dtype) if is_table else tensor.detach()
        kept[id(tensor)] = name, values.cpu().contiguous()
    return dict(kept.values())


def config_entries(model: Any) -> dict[str, Any]:
    dtype = str(model.dtype).removeprefix("torch.")
    known = next(c for c in type(model).__mro__ if c.__module__.startswith("transformers."))
    entries: dict[str, Any] = json.loads(model.config.to_json_string())
    return entries | {"architectures": [known.__name__], "dtype": dtype}


def generation_entries(model: Any) -> dict[str, Any] | None:
    return json.loads(model.generation_config.to_json_string()) if model.can_generate() else None
