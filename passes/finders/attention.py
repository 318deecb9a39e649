"""Finds attention, fused or spelled out, and makes it `nodes.attention`."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.editing import emit, erase_unused, sole_user
from ..graph.effects import Effects
from ..graph.heads import put_token_major, transposed
from ..graph.sites import AttentionSite
from ..graph.spellings import call, uncast
from ..graph.values import (
    all_equal,
    dtype,
    equal,
    is_float,
    is_tensor,
    number,
    pin,
    shape,
    unify,
)
from .linears import parameter_of, product_of
from .operands import as_heads, as_pages, uncopied, unrepeated, unscaled
from .scores import Unsupported, path_to_product, read_scores, scaled
from .sinks import sinks_around


class _Found(NamedTuple):
    result: Node
    query: Node
    key: Node
    value: Node
    scores: nodes.Scores
    covered: list[Node]


def attention_site(node: Node) -> AttentionSite:
    query, keys, scores, _ = node.args
    assert isinstance(scores, nodes.Scores)
    assert isinstance(query, nodes.Heads)
    cache = dtype(keys.pages) if isinstance(keys, nodes.Pages) else None
    masked = not scores.from_end or scores.bias is not None
    sizes = pin(query.tensor, -1), pin(node, -1)
    return AttentionSite(*sizes, dtype(node), cache, masked, scores.sinks is not None)


def nearest_weight(node: Node) -> Node | None:
    """The weight of the linear layer that a node's first operand comes from."""
    while node.target is not nodes.linear:
        sources = [source for source in node.all_input_nodes if source.op != "placeholder"]
        if not sources:
            return None
        node = sources[0]
    return parameter_of(product_of(node).weight)


def find_attention(graph: Graph, effects: Effects) -> None:
    for node in list(graph.nodes):
        name = "" if node.meta.get("erased") else call(node).name
        try:
            found = (
                _fused(node)
                if name == "sdpa"
                else _spelled_out(node)
                if name == "softmax"
                else None
            )
            if found is not None:
                _make_attention(found, effects)
        except Unsupported as reason:
            node.meta["left"] = "attention", nearest_weight(node), str(reason)


def _fused(node: Node) -> _Found:
    query, key, value, mask, dropout, causal, scale = call(node).args
    _check_operands(node, query, key, value)
    if number(dropout) != 0:
        raise Unsupported("dropout is active")
    scale = pin(query, -1) ** -0.5 if scale is None else number(scale)
    if scale is None or not isinstance(causal, bool):
        raise Unsupported("the scale or causality changes between calls")
    if mask is not None and (
        causal or not (is_float(mask) or (is_tensor(mask) and dtype(mask) is torch.bool))
    ):
        raise Unsupported("the mask is of an unusual kind")
    masks: dict[str, Any] = (
        {} if mask is None else {"keep" if dtype(mask) is torch.bool else "bias": mask}
    )
    return _Found(node, query, key, value, nodes.Scores(scale, causal=causal)._replace(**masks), [])


def _spelled_out(softmax: Node) -> _Found | None:
    source, dim = call(softmax).args
    sinks = sinks_around(softmax)
    path = path_to_product(source if sinks is None else sinks.scores)
    if path is None or dim not in (-1, len(shape(source)) - 1):
        return None
    after = [softmax if sinks is None else sinks.weights]
    while (user := sole_user(after[-1])) is not None and uncast(user) is not user:
        after.append(user)
    if any(len(node.users) > 1 for node in (*path, *after)):
        raise Unsupported("the attention weights or scores are returned or used again")
    name, args = call(user)
    if name == "dropout":
        raise Unsupported("dropout is active")
    if user is None or name != "matmul" or args[0] is not after[-1]:
        raise Unsupported("the softmax is not directly between two matrix products")

    (query, keys), value, scale = call(path[0]).args, args[1], 1.0
    _check_operands(user, query, keys, value)
    covered = [*path, *after]
    while (product := scaled(keys)) is not None:
        covered.append(keys)
        keys, scale = product[0], scale * product[1]
    key = transposed(keys, -1, -2) or emit(user, "transpose", keys, -1, -2)
    scores = read_scores(path, user)
    if sinks is not None:
        covered += sinks.covered
        scores = scores._replace(
            sinks=emit(user, operator.getitem, sinks.sinks, (0, slice(None), 0, 0))
        )
    return _Found(user, query, key, value, scores._replace(scale=scores.scale * scale), covered)


def _check_operands(*tensors: Node) -> None:
    if not all(map(is_float, tensors)):
        raise Unsupported("needs plain float32, bfloat16 or float16 tensors")
    if {len(shape(x)) for x in tensors} not in ({3}, {4}):
        raise Unsupported("needs operands of 3 or 4 dimensions")


def _make_attention(found: _Found, effects: Effects) -> None:
    result, query, key, value, scores, covered = found
    if not effects.can_move(covered, result):
        raise Unsupported("a tensor is changed in place between its steps")
    if len(shape(result)) == 3:
        query, key, value, bias, keep = (
            emit(result, "unsqueeze", x, 1) if x is not None and len(shape(x)) == 3 else x
            for x in (query, key, value, scores.bias, scores.keep)
        )
        scores = scores._replace(bias=bias, keep=keep)
    _check_shapes(result, query, key, value, scores)

    def reachable(node: Node) -> bool:
        return effects.can_move([node], result)

    query, factor = unscaled(uncopied(query, reachable), result, reachable)
    scores = scores._replace(scale=scores.scale * factor)
    key, value = uncopied(key, reachable), uncopied(value, reachable)
    shared = unrepeated(key, reachable), unrepeated(value, reachable)
    if shape(shared[0])[1] == shape(shared[1])[1]:
        key, value = (uncopied(x, reachable) for x in shared)
    keys = as_pages(key, value, reachable) or (as_heads(key, reachable), as_heads(value, reachable))
    if isinstance(keys, nodes.Pages) and _is_caches_own_mask(scores, keys, result, effects):
        scores = scores._replace(keep=scores.keep.args[2], causal=True, from_end=True)
    arguments = as_heads(query, reachable), keys, scores, dtype(result)
    if put_token_major(result, nodes.attention, *arguments) is None:
        raise Unsupported("the result has an unusual layout")
    erase_unused([query, key, value])


def _is_caches_own_mask(
    scores: nodes.Scores, keys: nodes.Pages, result: Node, effects: Effects
) -> bool:
    """Whether the mask is the cache's causal one, narrowed only by padding."""
    name, args = call(scores.keep)
    return (
        name == "causal_mask"
        and args[0] is keys.lengths
        and shape(args[2])[1:-1] == (1, 1)
        and equal(shape(scores.keep)[2], shape(result)[-2])
        and (scores.fill, scores.soft_cap) == (-math.inf, 0)
        and effects.can_move([scores.keep], result, harmless="qcompile.cache_append")
    )


def _check_shapes(result: Node, query: Node, key: Node, value: Node, scores: nodes.Scores) -> None:
    heads, key_heads, value_heads = (pin(x, 1) for x in (query, key, value))
    sizes = [pin(x, 3) for x in (query, key, value)]
    masks = [mask for mask in (scores.bias, scores.keep) if mask is not None]
    # Torch's fused attention needs these to agree, but does not tell the tracer so.
    unify(key, 2, value, 2)
    for mask in masks:
        for dim, (like, its_dim) in ((-1, (key, 2)), (-2, (query, 2)), (-4, (query, 0))):
            if len(shape(mask)) >= -dim and shape(mask)[dim] != 1:
                unify(mask, dim, like, its_dim)
    batch, _, tokens, _ = shape(query)
    if (
        not all(equal(shape(x)[0], batch) for x in (key, value))
        or 0 in (*sizes, heads, key_heads)
        or key_heads != value_heads
        or heads % key_heads
        or any(len(shape(mask)) > 4 for mask in masks)
        # The original call ran, so a mask fits the scores unless it enlarged the result.
        or not all_equal((shape(result)[0], shape(result)[-2]), (batch, tokens))
        or (len(shape(result)) == 4 and not equal(shape(result)[1], heads))
    ):
        raise Unsupported("the operands broadcast against each other")
