"""Turns a linear layer on DTensors into one on this rank's shard, which later passes can see.

A shard is rotated on its own, so no block of channels straddles two ranks.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from .graph.editing import emit, erase, substitute
from .graph.spellings import spelling
from .graph.values import example


def is_sharded(value: object) -> bool:
    return isinstance(value, Node) and hasattr(example(value), "placements")


def localize_linears(graph: Graph) -> None:
    """Expects a sharded weight's local part as the input in its `meta["shard"]`."""
    for node in list(graph.nodes):
        if spelling(node) == "to_local" and "shard" in node.args[0].meta:
            node.replace_all_uses_with(node.args[0].meta["shard"])
            erase(node)
        elif spelling(node) == "linear" and is_sharded(node) and not node.kwargs:
            x, weight, bias = (*node.args, None)[:3]
            if is_sharded(x) and isinstance(weight, Node) and "shard" in weight.meta:
                _localize(node, x, weight, bias)


def _localize(node: Node, x: Any, weight: Node, bias: Any) -> None:
    from torch.distributed.tensor import Partial, Replicate, Shard

    last, wanted = Shard(example(x).dim() - 1), example(node).placements
    # By the weight's placement: those of the input and the bias, and that of their product.
    rules = {
        Shard(0): (Replicate(), Shard(0), last),
        Shard(1): (last, Replicate(), Partial()),
        Replicate(): (Replicate(), Replicate(), Replicate()),
    }
    if not all(placement in rules for placement in example(weight).placements):
        return
    of_x, of_bias, gives = zip(*map(rules.get, example(weight).placements), strict=True)
    if any(b.is_partial() and a != b for a, b in zip(gives, wanted, strict=True)):
        return

    shard = weight.meta["shard"]
    (outputs, inputs), leading = example(shard).shape, example(x).shape[:-1]

    def fake(*sizes: Any, like: Node) -> Any:
        return example(shard).new_empty(sizes, dtype=example(like).dtype)

    x = emit(node, _to_local(of_x, 1), x, value=fake(*leading, inputs, like=x))
    if bias is not None:
        mesh = example(weight).device_mesh
        summed = math.prod(mesh.size(dim) for dim, p in enumerate(gives) if p.is_partial())
        bias = emit(node, _to_local(of_bias, summed), bias, value=fake(outputs, like=bias))
    product = emit(node, F.linear, x, shard, bias, value=fake(*leading, outputs, like=node))
    substitute(node, _from_local(gives, wanted), product, weight)


def _to_local(placements: Any, divisor: int) -> Callable[..., Any]:
    def to_local(whole: Any) -> Any:
        local = whole.redistribute(placements=placements).to_local()
        # A pending collective has no memory yet for a kernel to read.
        local = local.wait() if hasattr(local, "wait") else local
        return (local if divisor == 1 else local / divisor).contiguous()

    return to_local


def _from_local(gives: Any, wanted: Any) -> Callable[..., Any]:
    from torch.distributed.tensor import DTensor

    def from_local(local: Tensor, weight: Any) -> Any:
        whole = torch.empty(*local.shape[:-1], weight.shape[0], device="meta")
        y = DTensor.from_local(
            local, weight.device_mesh, gives, shape=whole.shape, stride=whole.stride()
        )
        return y if gives == wanted else y.redistribute(placements=wanted)

    return from_local
