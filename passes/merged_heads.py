"""Splits the heads out of products over [batch * heads, tokens, size], as BLOOM writes them."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .finders.scores import scaled
from .graph.editing import emit, replace, sole_user
from .graph.effects import Effects
from .graph.heads import transposed
from .graph.spellings import call, uncast
from .graph.values import all_equal, dtype, example, is_contiguous, is_float, number, shape


def split_merged_heads(graph: Graph, effects: Effects) -> None:
    for node in list(graph.nodes):
        if node.meta.get("erased") or not is_float(node) or effects.is_written(node):
            continue
        name, args = call(node)
        if name == "baddbmm":
            _open_baddbmm(node, *args)
        elif name == "reshape" and _splits(args[0], node):
            _split_scores(node, args[0], effects)
        elif name == "matmul" and is_float(args[0]) and call(args[0]).name == "reshape":
            weights, value = call(args[0]).args[0], args[1]
            fits = _splits(args[0], weights) and _same_batch(value, args[0])
            if (
                fits
                and call(uncast(weights)).name == "softmax"
                and effects.can_move([args[0]], node)
            ):
                product = emit(node, torch.matmul, weights, _split(node, value, weights, effects))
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


def _split(before: Node, x: Node, like: Node, effects: Effects) -> Node:
    """Goes back to the tensor whose heads were merged, if there is one: merging may have copied."""
    if (swapped := transposed(x, 1, 2)) is not None:
        return emit(before, "transpose", _split(before, swapped, like, effects), 2, 3)
    name, args = call(x)
    sizes = *shape(like)[:2], *shape(x)[1:]
    if name == "reshape" and all_equal(shape(args[0]), sizes) and effects.can_move([x], before):
        source: Node = args[0]
        return source
    return emit(before, "unflatten", x, 0, (-1, shape(like)[1]))


def _open_baddbmm(node: Node, bias: Any, query: Any, keys: Any, beta: Any, alpha: Any) -> None:
    """As a product, a scale and a sum. A `beta` of zero ignores the bias, NaN and all."""
    beta, alpha = number(beta), number(alpha)
    if beta not in (0, 1) or alpha is None or not all(map(is_float, (bias, query, keys))):
        return
    if not is_contiguous(node) or any(dtype(x) is not dtype(node) for x in (bias, query, keys)):
        return
    scores = emit(node, operator.mul, emit(node, torch.matmul, query, keys), alpha)
    scores = emit(node, operator.add, scores, bias) if beta else scores
    scores.meta["example_value"] = example(node)
    replace(node, scores)


def _split_scores(node: Node, scores: Node, effects: Effects) -> None:
    """The scores are a product, which may be scaled and may have a bias."""
    name, args = call(scores)
    inner, *biases = args if name == "add" else [scores]
    product, scale = scaled(inner) or (inner, 1)
    passed = [product, inner, scores]
    if call(product).name != "matmul" or not all(map(sole_user, passed)):
        return
    operands = [*call(product).args, *biases]
    if effects.can_move(passed, node) and all(_same_batch(x, scores) for x in operands):
        query, keys, *biases = (_split(node, x, node, effects) for x in operands)
        result = emit(node, torch.matmul, query, keys)
        result = result if scale == 1 else emit(node, operator.mul, result, scale)
        replace(node, emit(node, operator.add, result, *biases) if biases else result)
