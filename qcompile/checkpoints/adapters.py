"""What peft may do to packed layers, whose weights it would take for float matrices."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..config import OPTIONS
from ..formats.format import Format, Layout
from ..formats.table import choose_format
from ..formats.uint8 import Uint8
from ..frontend.forward import is_compiled
from ..frontend.in_place import compile, config_of
from ..weights.layers import QuantizedEmbedding, QuantizedLinear, QuantizedStack, is_packed
from ..weights.module_formats import round_and_pack
from .transformers_internals import mark_initialized
from .unpacking import unpack_layer

_UNMERGED = "qcompile_unmerged"
"""While adapters are merged, their layer keeps its packed weight from before under this name."""


def on_new_submodule(owner: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    """Runs when any module gets a submodule. One that it returns is used instead."""
    is_peft = any(base.__module__.startswith("peft.") for base in type(owner).__mro__)
    if not is_peft or child is None or not any(map(is_packed, child.modules())):
        return None
    # peft trains a copy of what `modules_to_save` names, and reads an embedding's table directly.
    if name == "original_module" or isinstance(child, QuantizedEmbedding):
        return _in_float(child)
    if name == "base_layer" and isinstance(child, QuantizedLinear):
        _override(owner, merge=_change_weight, unmerge=_change_weight)
    if name == "model":
        _override(owner, _check_target_module_exists=_is_target, _inject_parameters=_adapt_stacks)
    return None


def _override(owner: nn.Module, **methods: Callable[..., Any]) -> None:
    """For this one object. Each gets it and the method's name first."""
    for name, method in methods.items():
        if hasattr(type(owner), name):
            vars(owner)[name] = functools.partial(method, owner, name)


def _original(owner: nn.Module, name: str) -> Any:
    return inspect.getattr_static(type(owner), name).__get__(owner, type(owner))


def _is_target(tuner: Any, method: str, /, config: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    """A packed stack stands for a parameter, which `target_modules` never names."""
    is_target = _original(tuner, method)(config, key, *args, **kwargs)
    is_stack = is_target and isinstance(dict(tuner.model.named_modules()).get(key), QuantizedStack)
    return not is_stack and is_target


def _adapt_stacks(tuner: Any, method: str, /, peft_config: Any, *args: Any, **kwargs: Any) -> Any:
    """peft adds to the parameters that `target_parameters` names, so those stacks become float."""
    model, ends = tuner.model, tuple(f".{name}" for name in peft_config.target_parameters)
    stacks = (path for path, x in model.named_modules() if isinstance(x, QuantizedStack))
    paths = [path for path in stacks if f".{path}".replace(".base_layer", "").endswith(ends)]
    for path in paths:
        unpack_layer(model, model.get_submodule(path))
    if paths and is_compiled(model):
        # Their values lie on the grid, so rounding them again would erase a small merged update.
        config = config_of(model)
        globs = ["*.".join(path.replace(".base_layer", "").rsplit(".", 1)) for path in paths]
        options = {name: getattr(config, name) for name in OPTIONS}
        compile(model, **options | {"skip": (*config.skip, *globs)})
    return _original(tuner, method)(peft_config, *args, **kwargs)


def _in_float(module: nn.Module) -> nn.Module:
    holder = nn.Sequential(module)
    for part in list(module.modules()):
        unpack_layer(holder, part)
    return holder[0]


def _change_weight(owner: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """peft merges or unmerges in a float layer, which is then packed again."""
    packed, merged = owner.base_layer, list(owner.merged_adapters)
    if not isinstance(packed, QuantizedLinear):
        return _original(owner, method)(*args, **kwargs)
    owner.base_layer = layer = _in_float(packed)
    try:
        result = _original(owner, method)(*args, **kwargs)
    finally:
        owner.base_layer = packed
    if owner.merged_adapters == merged:
        return result
    if not merged:
        vars(owner)[_UNMERGED] = (packed,)
    if owner.merged_adapters:
        owner.base_layer = _repacked(packed, layer)
    else:
        (owner.base_layer,) = vars(owner).pop(_UNMERGED)
        owner.base_layer.to(packed.like).bias = layer.bias
    return result


def _repacked(before: QuantizedLinear, layer: Any) -> QuantizedLinear:
    """At 8 bits, and on another grid: the same one would round a small update back to nothing."""
    format = choose_format("int8", None, before.in_features)
    if before.layout.format.code_type == format.code_type:
        format = Format(Uint8(), 32, torch.bfloat16, "plain", conditioned=True)
    layout = Layout(format, before.out_features, before.in_features)
    with torch.inference_mode(False):
        bits = round_and_pack(layer.weight, layout)
        after = QuantizedLinear(
            bits, layout, layer.bias, before.activation_scheme, before.like.dtype
        )
    vars(after).update(
        {name: x for name, x in vars(before).items() if name.startswith("qcompile_")}
    )
    mark_initialized(after)
    return after.train(before.training)
