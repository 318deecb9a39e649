"""Puts the packed layers into a model that transformers has given its other weights."""

import glob
from typing import Any

from torch import nn

from ..frontend.in_place import compile
from ..kernels.cpu.memory import return_freed_memory
from ..weights.calibrated import Calibration
from ..weights.layers import QuantizedEmbedding, QuantizedLinear, QuantizedStack
from ..weights.tables import as_table
from ..weights.watch import content_hash
from .building import Builder
from .guards import guard
from .settings import METHOD
from .transformers_internals import name_weights, use_own_experts
from .unpacking import needed_in_float, put_layer, unpack_layer


def install(model: nn.Module, builder: Builder) -> None:
    scheme = builder.config.for_device("cpu").activation_scheme
    parameters: dict[int, nn.Parameter] = {}
    for name in builder.packed_names:
        (packed, layout), slot = builder.bits[name], builder.slots[name]
        if id(packed) not in parameters:
            parameters[id(packed)] = nn.Parameter(packed.to(builder.device), requires_grad=False)
        weight, path = parameters[id(packed)], name.rpartition(".")[0]
        if slot.kind == "stack":
            use_own_experts(slot.module, METHOD)
            put_layer(model, name, QuantizedStack(weight, layout, scheme, builder.dtype))
        elif slot.kind == "table":
            table: Any = as_table(slot.module)
            layer = QuantizedEmbedding(weight, layout, slot.module, table.factor, builder.dtype)
            put_layer(model, path, layer)
        else:
            bias: Any = getattr(slot.module, "bias", None)
            if name in builder.biases:
                bias = nn.Parameter(builder.biases[name].to(builder.device, builder.dtype))
            put_layer(model, path, QuantizedLinear(weight, layout, bias, scheme, builder.dtype))


def finish(model: Any, builder: Builder) -> dict[str, Any]:
    """Compiles the model, and returns the options that it got."""
    name_weights(model.config, None)
    read = [name for name in builder.packed_names if builder.slots[name].is_read_by_owner]
    for path in needed_in_float(model, [name.rpartition(".")[0] for name in read]):
        unpack_layer(model, model.get_submodule(path))
    as_they_are = list(builder.dequantized)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, (packed, layout) in builder.bits.items():
        if name not in parameters or not parameters[name].is_floating_point():
            continue
        path, _, attribute = name.rpartition(".")
        if builder.layouts.get(name) == layout:
            # Compiling then takes these bits, where it would have rounded them again.
            content = content_hash(parameters[name].detach())
            Calibration(packed, layout, content).attach(model.get_submodule(path), attribute)
        elif builder.slots[name].kind != "table":
            as_they_are.append(name)
    options = dict(builder.options)
    if as_they_are and builder.config.weight_dtype != "float":
        globs = (glob.escape(name.removesuffix(".weight")) for name in as_they_are)
        options["skip"] = tuple(dict.fromkeys([*builder.config.skip, *globs]))
    return_freed_memory()
    guard(model)
    compile(model, **options)
    return options
