"""Gives twins to the operators that follow a convolution, so that channels stay last.

A rule gets the node and its arguments. Where it gives no twin, the node reads eager's layout.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from .graph import nodes
from .graph.editing import substitute
from .graph.sites import Taps
from .graph.spellings import call, spelling, viewed
from .graph.twins import Twins, can_have_twin, twin_dimension
from .graph.values import dtype, example, is_float, is_tensor, number, shape
from .out_of_place import ELEMENTWISE

_UPSAMPLING = "interpolate", "upsample_nearest2d", "upsample_bilinear2d", "conv_transpose2d"
"""No step covers these, but torch has kernels for them with channels last."""


def follow(node: Node, twins: Twins) -> None:
    if (whole := viewed(node)) is not None:
        twins.take_slice(node, whole)
    name, args = call(node)
    name, args = ("activation", node.args) if node.target is nodes.activation else (name, args)
    sources = [x for x in node.all_input_nodes if twins.has(x, node)]
    if not sources or not is_float(node) or not can_have_twin(node):
        return
    if name in _RULES:
        _RULES[name](twins, node, *args)
    elif spelling(node) in _UPSAMPLING and len(shape(node)) == 4 and node.args[:1] == (sources[0],):
        twins.pass_through(node, sources[0])


def per_dimension(setting: Any, rank: int) -> list[int]:
    """A number for each dimension, or none if one of them varies between calls."""
    given = list(map(number, setting if isinstance(setting, list | tuple) else [setting]))
    known = [int(x) for x in given if x is not None] * (rank if len(given) == 1 else 1)
    return known if len(known) == rank and None not in given else []


def _elementwise(function: Callable[..., Any], twins: Twins, node: Node, *args: Any) -> None:
    tensors = [x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)]
    is_alike = all(is_tensor(x) and dtype(x) is dtype(node) for x in tensors)
    if is_alike and _has_rank_of_twins(node, twins):
        operands = (twins.read(x, node) if x in tensors else x for x in args)
        twins.give(node, function, *operands)


def _has_rank_of_twins(node: Node, twins: Twins) -> bool:
    """Broadcasting to more dimensions would move the channels."""
    sources = [x for x in node.all_input_nodes if twins.has(x, node)]
    return all(len(shape(x)) == len(shape(node)) for x in sources)


def _norm(twins: Twins, node: Node, x: Any, groups: Any, epsilon: Any, *vectors: Any) -> None:
    groups, epsilon = number(groups), number(epsilon)
    are_vectors = all(v is None or (is_float(v) and shape(v) == shape(x)[1:2]) for v in vectors)
    if are_vectors and groups is not None and epsilon is not None and dtype(x) is dtype(node):
        spec = nodes.BatchNorm(epsilon, *vectors)
        twins.give(node, nodes.channel_norm, twins.read(x, node), spec, int(groups), None)


def _pooling(kind: str, twins: Twins, node: Node, x: Any, *settings: Any) -> None:
    *amounts, rounds_up, counts_padding, rank = settings
    counts, strides, dilations, paddings = (per_dimension(x, rank) for x in amounts)
    taps = list(map(Taps, counts, strides, dilations, paddings, paddings))
    if len(taps) != len(shape(x)) - 2 or not isinstance(rounds_up, bool):
        return
    if counts_padding and any(paddings):
        # What the rounding adds would not count.
        if rounds_up:
            return
        kind = "mean_with_padding"
    if rounds_up:
        # No window starts past the input.
        taps = [x._replace(after=min(x.after + x.stride, x.span) - 1) for x in taps]
    twins.give(node, nodes.pooling, twins.read(x, node), tuple(taps), kind)


def _reduction(
    function: Callable[..., Any], twins: Twins, node: Node, x: Any, dim: Any, keeps: Any
) -> None:
    rank, given = len(shape(x)), dim if isinstance(dim, list | tuple) else [dim]
    dims = sorted(twin_dimension(d, rank) for d in per_dimension(given, len(given)))
    if not dims or dtype(x) is not dtype(node):
        return
    if keeps is True:
        twins.give(node, function, twins.read(x, node), dims, True)
    elif keeps is False and dims == list(range(1, rank - 1)):
        substitute(node, function, twins.read(x, node), dims)


def _adaptive_mean(twins: Twins, node: Node, x: Any, rank: int) -> None:
    if shape(node)[2:] == (1,) * rank:
        _reduction(torch.mean, twins, node, x, list(range(2, 2 + rank)), True)


def _cat(twins: Twins, node: Node, parts: Any, dim: Any) -> None:
    rank, are_known = len(shape(node)), isinstance(parts, list | tuple) and isinstance(dim, int)
    if are_known and all(is_float(x) and len(shape(x)) == rank for x in parts):
        twins.give(node, torch.cat, [twins.read(x, node) for x in parts], twin_dimension(dim, rank))


_RULES: dict[str, Callable[..., None]] = {
    **{name: partial(_elementwise, function) for name, function in ELEMENTWISE.items()},
    "activation": partial(_elementwise, nodes.activation),
    "channel_norm": _norm,
    "max_pool": partial(_pooling, "max"),
    "mean_pool": partial(_pooling, "mean"),
    "adaptive_mean": _adaptive_mean,
    **{name: partial(_reduction, getattr(torch, name)) for name in ("mean", "sum", "amax")},
    "cat": _cat,
}
