"""Splits the heads out of products over [batch * heads, tokens, size], as DeBERTa writes them."""

import operator

import torch
from torch.fx import Graph, Node

from .graph.editing import emit, replace, sole_user
from .graph.effects import Effects
from .graph.spellings import call, uncast
from .graph.values import all_equal, example, is_contiguous, is_float, shape


def split_merged_heads(graph: Graph, effects: Effects) -> None:
    for node in list(graph.nodes):
        if node.meta.get("erased") or not is_float(node) or effects.is_written(node):
            continue
        name, args = call(node)
        if name == "reshape" and _splits(args[0], node):
            _split_scores(node, args[0], effects)
        elif name == "matmul" and is_float(args[0]) and call(args[0]).name == "reshape":
            weights, value = call(args[0]).args[0], args[1]
            fits = _splits(args[0], weights) and _same_batch(value, args[0])
            if (
                fits
                and call(uncast(weights)).name == "softmax"
                and effects.can_move([args[0]], node)
            ):
                product = emit(node, torch.matmul, weights, _split(node, value, weights))
                replace(node, emit(node, "flatten", product, 0, 1, value=example(node)))


def _splits(merged: Node, split: Node) -> bool:
    return (
        (len(shape(merged)), len(shape(split))) == (3, 4)
        and all_equal(shape(merged)[1:], shape(split)[2:])
        and isinstance(shape(split)[1], int)
        and is_contiguous(split)
    )


def _same_batch(x: object, like: Node) -> bool:
    return is_float(x) and len(shape(x)) == 3 and all_equal(shape(x)[:1], shape(like)[:1])


def _split(before: Node, x: Node, like: Node) -> Node:
    return emit(before, "unflatten", x, 0, (-1, shape(like)[1]))


def _split_scores(node: Node, scores: Node, effects: Effects) -> None:
    """The scores are a product, or a product plus a bias."""
    name, args = call(scores)
    product, *biases = args if name == "add" else [scores]
    if call(product).name != "matmul" or not all(map(sole_user, (product, scores))):
        return
    operands = [*call(product).args, *biases]
    if effects.can_move([product, scores], node) and all(_same_batch(x, scores) for x in operands):
        query, keys, *biases = (_split(node, x, node) for x in operands)
        result = emit(node, torch.matmul, query, keys)
        replace(node, emit(node, operator.add, result, *biases) if biases else result)
