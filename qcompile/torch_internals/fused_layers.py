"""The shapes of torch's fused transformer operators, for the releases that lack them."""

import functools
from typing import Any

import torch
from torch import Tensor


def _encoder_layer_shape(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


def _attention_shapes(
    query: Tensor, key: Tensor, _value: Tensor, _width: int, heads: int, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    """After four weights and a mask come two flags, which are left out where they are true."""
    wants_weights, averages = (*rest[5:], True, True)[:2]
    batch, length, _ = query.shape
    shape = batch, *[heads] * (not averages), length, key.shape[1]
    return query.new_empty(query.shape), query.new_empty(shape) if wants_weights else None


@functools.cache
def let_dynamo_trace_fused_layers() -> torch.library.Library:
    """Older releases cannot give these operators' shapes, and leave the whole model to eager."""
    library = torch.library.Library("aten", "IMPL")
    shapes = {
        "_transformer_encoder_layer_fwd": _encoder_layer_shape,
        "_native_multi_head_attention": _attention_shapes,
    }
    for name, shape in shapes.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            library.impl(name, shape, "Meta")
    return library
