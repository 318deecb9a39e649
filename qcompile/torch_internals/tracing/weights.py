"""Adds a copied block's weights to the graph, in a third of the time that Dynamo takes."""

from typing import Any

import torch
from torch import nn
from torch._dynamo.utils import _extract_tensor_dict
from torch._dynamo.variables.builder import GraphArg, wrap_fx_proxy
from torch._subclasses.fake_tensor import FakeTensor

from ..tensors import storage_uses

_ALONE = 2
"""The uses of a storage that has one tensor."""


def is_plain_new_weight(output: Any, value: Any) -> bool:
    """Whether its layout is all that a trace can learn of it, and no other input is related."""
    return (
        type(value) is nn.Parameter
        and value not in output.side_effects
        and value.device.type in ("cpu", "cuda")
        and value.grad is None
        and not (value.is_inference() or value.is_conj() or value.is_neg())
        and value.storage_offset() == 0
        and next(storage_uses([value.untyped_storage()])) == _ALONE
    )


def add_weight(tx: Any, weight: nn.Parameter, source: Any) -> Any:
    """As Dynamo's `wrap_tensor`, but the caller answers for a guard on the layout."""
    output, shape, strides = tx.output, weight.shape, weight.stride()
    plain = torch.empty_strided(shape, strides, dtype=weight.dtype, device="meta")
    fake = FakeTensor(output.fake_mode, plain.requires_grad_(weight.requires_grad), weight.device)
    vars(fake)["_is_param"] = True
    name = f"weight_{len(output.input_source_to_var)}"
    proxy = output.root_tracer.create_graph_input(name, nn.Parameter, fake, source=source)
    proxy.node.meta["grapharg"] = GraphArg(source, weight, False, fake)
    proxy.node.meta["tensor_dict"] = _extract_tensor_dict(weight)
    variable = wrap_fx_proxy(tx, proxy, fake, source=source)
    output.side_effects.track_object_existing(weight, variable)
    output.input_source_to_var[source] = variable
    output.input_source_to_sizes_strides[source] = {"size": shape, "stride": strides}
    return variable
