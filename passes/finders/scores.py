"""Reads the steps between a query-key product and its softmax."""

import itertools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from ..graph import nodes
from ..graph.editing import emit
from ..graph.spellings import call, spelling, uncast
from ..graph.values import all_equal, dtype, is_float, is_tensor, number, shape

# Scale, cap, scale, two masks and a few conversions; anything longer is not attention.
_LONGEST_PATH = 12


class Unsupported(Exception):
    """Attention that must stay as written. The message is the reason."""


def path_to_product(node: Any, budget: int = _LONGEST_PATH) -> list[Node] | None:
    """The nodes from a product of two activations up to `node`, in order."""
    if not is_tensor(node) or budget == 0 or node.target in nodes.CANONICAL:
        return None
    if call(node).name == "matmul":
        return [node]
    paths = (
        path_to_product(source, budget - 1)
        for source in node.all_input_nodes
        if is_float(source) or dtype(node) is torch.float64
    )
    shortest = min(filter(None, paths), key=len, default=None)
    return None if shortest is None else [*shortest, node]


def scalar(value: Any) -> float | None:
    """A number, also one that the graph first makes into a tensor."""
    if is_tensor(value) and shape(value) == ():
        if call(value).name == "cast" and dtype(value).is_floating_point:
            return scalar(value.args[0])
        name, args = call(value)
        return number(args[0]) if name == "fill" and args else None
    return number(value)


def scaled(node: Any) -> tuple[Node, float] | None:
    """The tensor and the factor, if `node` is their product."""
    name, args = call(node)
    if name == "mul":
        for x, factor in (args, args[::-1]):
            if is_float(x) and (known := scalar(factor)) is not None:
                return x, known
    if name == "div" and is_float(args[0]) and (known := scalar(args[1])):
        return args[0], 1 / known
    return None


def read_scores(path: list[Node], before: Node) -> nodes.Scores:
    """Folds the path's steps into `Scores`, adding any nodes that takes ahead of `before`."""
    scores = nodes.Scores(scale=1.0, nan_if_empty=True)
    biases: list[Node] = []
    keep = None
    for source, node in itertools.pairwise(path):
        name, args = call(node)
        masked = bool(biases) or keep is not None
        if not all_equal(shape(node), shape(source)):
            raise Unsupported("the scores change shape before the softmax")
        if name == "copy" or uncast(node) is not node:
            continue
        if (product := scaled(node)) and not masked and product[1] > 0:
            cap = scores.soft_cap * product[1]
            scores = scores._replace(scale=scores.scale * product[1], soft_cap=cap)
        elif name == "tanh" and not masked and not scores.soft_cap:
            scores = scores._replace(soft_cap=1.0)
        elif name == "add" and is_float(other := args[args[0] is source]) and other is not source:
            if keep is not None and scores.fill != -math.inf:
                raise Unsupported("a bias is added after masked scores are filled")
            biases.append(other)
        elif keep is None and (selection := _selection(node, source)) is not None:
            keep = selection
            scores = scores._replace(fill=selection[2])
        else:
            raise Unsupported(f"the scores pass through {spelling(node) or node.target}")
    for bias in biases:
        total = bias if scores.bias is None else emit(before, operator.add, scores.bias, bias)
        scores = scores._replace(bias=total)
    if keep is not None:
        mask, inverted, _ = keep
        scores = scores._replace(keep=emit(before, operator.invert, mask) if inverted else mask)
    return scores


def _selection(node: Node, source: Node) -> tuple[Node, bool, float] | None:
    """The mask, whether it is true for the hidden keys, and the value that those get."""
    name, args = call(node)
    if name == "masked_fill" and args[0] is source:
        mask, inverted, fill = args[1], True, args[2]
    elif name == "where":
        mask, inverted = args[0], args[2] is source
        fill = args[1] if inverted else args[2]
    else:
        return None
    known = scalar(fill)
    return (
        (mask, inverted, known)
        if known is not None and is_tensor(mask) and dtype(mask) is torch.bool
        else None
    )
