"""A model as a compressed-tensors checkpoint, in the form that transformers and vLLM read."""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..config import Config
from ..formats import packing
from ..formats.format import Layout, Quantized
from ..weights.linear_layers import linear_layers
from ..weights.module_formats import layout_for
from . import compressing, contents
from .transformers_internals import as_published

_EXPERTS = r".*\.experts\.\d+\..*"
"""transformers looks for the word in a pattern, and vLLM matches it with each expert's path."""


def compressed_checkpoint(model: Any, config: Config) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the `quantization_config`."""
    rounds_activations = config.for_device(model.device.type).activation_scheme == "dynamic"
    state: dict[str, Tensor] = {}
    groups = {}
    for path, weight in _dense_weights(model, config):
        groups[path], parts = compressing.encode(path, weight, rounds_activations)
        state |= _named(path, parts)
    state |= contents.float_state(model, groups)
    stacks = {name: state.pop(name) for name in list(state) if _is_split(model, name, state[name])}
    experts, patterns, in_float = _experts(model, stacks, config)
    if not groups and not patterns:
        raise ValueError("no layer is quantized; use save_pretrained for a float model")
    ignored = _float_layers(model, groups) + [_pattern_for(name) for name in in_float]
    settings = compressing.settings_for(groups, patterns, list(dict.fromkeys(ignored)))
    tensors = as_published(model, state) | experts
    return {name: tensor.contiguous() for name, tensor in tensors.items()}, settings


def _named(path: str, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{path}.{part}": tensor for part, tensor in parts.items()}


def _dense_weights(model: Any, config: Config) -> Iterator[tuple[str, Quantized]]:
    """Other engines keep routers and the output layer in float."""
    yield from contents.packed_layers(model)
    for path, layer, layout in contents.layers_to_round(model, config):
        if not layer.is_plain:
            continue
        if not isinstance(layer.module, nn.Linear):
            kind = type(layer.module).__name__
            raise ValueError(f"{path} is a {kind}, which compressed-tensors cannot hold")
        if (calibrated := contents.calibrated_bits(layer.module, "weight", layout)) is not None:
            yield path, packing.unpack(calibrated, layout)
        elif layer.module is not model.get_output_embeddings():
            yield path, compressing.round_unrotated(layer.matrix.cpu(), layout)


def _float_layers(model: Any, quantized: dict[str, Any]) -> list[str]:
    """Under their paths in the model, which transformers matches, and in the file, for vLLM."""
    linears: dict[str, Any] = {path: layer.module for path, layer in linear_layers(model).items()}
    linears |= {path: m for path, m in model.named_modules() if isinstance(m, nn.Linear)}
    weights = {f"{p}.weight": m.weight.detach() for p, m in linears.items() if p not in quantized}
    return [name.removesuffix(".weight") for name in [*weights, *as_published(model, weights)]]


def _is_split(model: Any, name: str, tensor: Tensor) -> bool:
    """Whether this is a stack of experts that files hold as a matrix for each."""
    if tensor.dim() != 3:
        return False
    parts = as_published(model, {name: tensor.to("meta")})
    return all(re.match(_EXPERTS, key) and part.dim() == 2 for key, part in parts.items())


def _experts(
    model: Any, stacks: dict[str, Tensor], config: Config
) -> tuple[dict[str, Tensor], dict[str, Any], list[str]]:
    """Their tensors, their entry in `config_groups` by pattern, and the stacks left in float.

    transformers reads separate experts only if they are quantized, all in one scheme, with no
    zero points, and at 8 bits not as W8A8. It reads float ones only as a stack.
    """
    layouts = {name: layout_for(model, stack[0], [name], config) for name, stack in stacks.items()}
    chosen = {name: layout for name, layout in layouts.items() if layout is not None}
    tensors = {name: stack for name, stack in stacks.items() if name not in chosen}
    in_float, patterns = list(tensors), {}
    group_size = _shared_group_size(list(chosen.values()))
    for name, layout in chosen.items():
        for key, matrix in as_published(model, {name: stacks[name]}).items():
            path = key.removesuffix(".weight")
            weight = compressing.round_symmetric(
                matrix, layout.format.code_type.weight_dtype, group_size
            )
            group, parts = compressing.encode(path, weight, rounds_activations=False)
            tensors |= _named(path, parts)
            # A matrix that is one group wide passes for one with a scale per row.
            if _EXPERTS not in patterns or "group_size" in group["weights"]:
                patterns[_EXPERTS] = group
    return tensors, patterns, in_float


def _shared_group_size(layouts: list[Layout]) -> int:
    size = min((layout.format.group_size for layout in layouts), default=0)
    width = math.gcd(*(layout.in_features for layout in layouts))
    return compressing.whole_groups(size, width) if size else 0


def _pattern_for(stack: str) -> str:
    return f"re:{re.escape(stack.rpartition('.')[0])}\\..*"
