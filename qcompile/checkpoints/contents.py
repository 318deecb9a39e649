"""What a model gives to a checkpoint of any format."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from ..config import Config
from ..formats import packing
from ..formats.format import Layout, Quantized
from ..weights.calibrated import Calibration
from ..weights.layers import PackedLayer, QuantizedLinear, QuantizedStack
from ..weights.linear_layers import LinearLayer, linear_layers
from ..weights.module_formats import chosen_layouts
from ..weights.tables import as_table
from .settings import take_settings
from .transformers_internals import has_own_code
from .unpacking import float_values


def packed_layers(model: nn.Module) -> Iterator[tuple[str, Quantized]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLinear):
            yield path, packing.unpack(module.weight.detach().cpu(), module.layout)


def layers_to_round(model: nn.Module, config: Config) -> Iterator[tuple[str, LinearLayer, Layout]]:
    layers = linear_layers(model)
    for path, layout in chosen_layouts(model, layers, config).items():
        yield path, layers[path], layout


def calibrated_bits(module: nn.Module, attribute: str, layout: Layout) -> Tensor | None:
    known = Calibration.of(module, attribute)
    if known is None or known.layout != layout or not known.applies(getattr(module, attribute)):
        return None
    return known.packed.cpu()


def named_state(model: nn.Module) -> dict[str, tuple[Tensor, Any]]:
    """Each tensor with the module that holds it, under the name that it has in a float model."""
    state = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path = name.rpartition(".")[0]
        holder = model.get_submodule(path)
        state[path if isinstance(holder, QuantizedStack) else name] = tensor, holder
    return state


def is_packed_weight(tensor: Tensor, holder: nn.Module) -> bool:
    return isinstance(holder, PackedLayer) and tensor is holder.weight


def float_state(model: nn.Module, quantized: Collection[str]) -> dict[str, Tensor]:
    """Without the quantized layers' weights, the embeddings tied to them, and second names."""
    state = named_state(model)
    packed = {id(state.pop(f"{path}.weight")[0]) for path in quantized}
    kept: dict[int, tuple[str, Tensor]] = {}
    for name, (tensor, holder) in state.items():
        is_bytes = is_packed_weight(tensor, holder)
        if id(tensor) in kept or (id(tensor) in packed and (is_bytes or as_table(holder))):
            continue
        values = float_values(model, holder) if is_bytes else tensor.detach()
        kept[id(tensor)] = name, values.cpu().contiguous()
    return dict(kept.values())


def config_entries(model: Any) -> dict[str, Any]:
    dtype = str(model.dtype).removeprefix("torch.")
    classes = (c for c in type(model).__mro__ if c.__module__.startswith("transformers."))
    known = type(model) if has_own_code(model) else next(classes)
    entries: dict[str, Any] = json.loads(model.config.to_json_string())
    take_settings(entries)
    return entries | {"architectures": [known.__name__], "dtype": dtype}


def generation_entries(model: Any) -> dict[str, Any] | None:
    return json.loads(model.generation_config.to_json_string()) if model.can_generate() else None
