"""Opens the calls that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` arrive as.

Each decomposition runs on proxies, and returns None for what it does not cover.
"""

import inspect
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from .graph.editing import erase, erase_unused, evaluate
from .graph.spellings import spelling
from .graph.values import dtype, is_contiguous, is_tensor, number, shape

Traced = Any


def _rank(x: Traced) -> int:
    return len(shape(x.node))


def _additive(mask: Traced, like: Traced) -> Traced:
    """These modules' boolean masks are true where a key is hidden."""
    if mask is None or dtype(mask.node) is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype(like.node)).masked_fill(mask, -math.inf)


def _project(inputs: list[Traced], weight: Traced, bias: Traced) -> list[Traced]:
    weights = weight if isinstance(weight, list) else weight.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [F.linear(x, weights[i], biases[i]) for i, x in enumerate(inputs)]


def _attend(
    projected: list[Traced], heads: int, width: int, mask: Traced, dropout: float = 0.0
) -> tuple[Traced, Traced]:
    """Spelled out, because the modules' fused paths give NaN for a query with no key."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    weights = (scores if mask is None else scores + mask).softmax(-1)
    weights = F.dropout(weights, dropout) if dropout else weights
    return (weights @ v).transpose(1, 2).flatten(2), weights


def _native_attention(
    query: Traced, key: Traced, value: Traced, embed_dim: int, num_head: int,
    qkv_weight: Traced, qkv_bias: Traced, proj_weight: Traced, proj_bias: Traced,
    mask: Traced = None, need_weights: bool = True, average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Traced, Traced]:  # fmt: skip
    if mask is not None:
        # The fused path hides a key wherever a float mask is not zero.
        mask = _additive(mask.to(torch.bool), query)
        if mask_type == 1 and _rank(mask) == 2:
            mask = mask[:, None, None]
    y, weights = _attend(
        _project([query, key, value], qkv_weight, qkv_bias), num_head, embed_dim, mask
    )
    weights = weights.mean(1) if average_attn_weights else weights
    return F.linear(y, proj_weight, proj_bias), weights if need_weights else None


def _encoder_layer(
    x: Traced, embed_dim: int, num_heads: int,
    qkv_weight: Traced, qkv_bias: Traced, proj_weight: Traced, proj_bias: Traced,
    use_gelu: bool, norm_first: bool, eps: float,
    norm_weight_1: Traced, norm_bias_1: Traced, norm_weight_2: Traced, norm_bias_2: Traced,
    ffn_weight_1: Traced, ffn_bias_1: Traced, ffn_weight_2: Traced, ffn_bias_2: Traced,
    mask: Traced = None, mask_type: int | None = None,
) -> Traced:  # fmt: skip
    def attend(y: Traced) -> Traced:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _native_attention(
            y, y, y, embed_dim, num_heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(y: Traced) -> Traced:
        y = F.linear(y, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(y) if use_gelu else F.relu(y), ffn_weight_2, ffn_bias_2)

    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + block(F.layer_norm(x, (embed_dim,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (embed_dim,), weight, bias, eps)
    return x


def _functional_attention(*args: Any, **kwargs: Any) -> tuple[Traced, Traced] | None:
    bound = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    query, heads, width = given["query"], given["num_heads"], given["embed_dim_to_check"]
    unusual = any(given[name] is not None for name in ("bias_k", "static_k", "static_v"))
    if unusual or given["add_zero_attn"]:
        return None
    dropout = given["dropout_p"] if given["training"] else 0.0
    if not isinstance(dropout, int | float):
        return None

    batched = _rank(query) == 3
    sources = [given[name] for name in ("query", "key", "value")]
    batch_first = {x.node: x.transpose(0, 1) if batched else x.unsqueeze(0) for x in sources}
    separate = [given[f"{name}_proj_weight"] for name in "qkv"]
    weight = separate if given["use_separate_proj_weight"] else given["in_proj_weight"]
    projected = _project([batch_first[x.node] for x in sources], weight, given["in_proj_bias"])

    mask, padding = (_additive(given[name], query) for name in ("attn_mask", "key_padding_mask"))
    if mask is not None and _rank(given["attn_mask"]) == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        padding = padding[..., None, None, :]
        mask = padding if mask is None else mask + padding

    weights = None
    if given["need_weights"]:
        y, weights = _attend(projected, heads, width, mask, dropout)
        weights = weights.mean(1) if given["average_attn_weights"] else weights
    else:
        causal = given["is_causal"] and padding is None
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
        y = F.scaled_dot_product_attention(q, k, v, None if causal else mask, dropout, causal)
        y = y.transpose(1, 2).flatten(2)
    y = F.linear(y, given["out_proj_weight"], given["out_proj_bias"])
    if batched:
        return y.transpose(0, 1).contiguous(), weights
    return y.squeeze(0), None if weights is None else weights.squeeze(0)


_DECOMPOSITIONS: dict[str | None, Any] = {
    "multi_head_attention_forward": _functional_attention,
    "_native_multi_head_attention": _native_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}


class _Tracer(GraphAppendingTracer):
    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        node = super().create_node(*args, **kwargs)
        evaluate(node)
        return node


def decompose(graph: Graph) -> None:
    tracer = _Tracer(graph)

    def traced(node: Node) -> Any:
        return Proxy(node, tracer) if number(node) is None else number(node)

    for node in list(graph.nodes):
        decomposition = _DECOMPOSITIONS.get(spelling(node))
        if decomposition is None or not is_tensor(node.args[0]):
            continue
        if not is_tensor(node) and any(user.target is not operator.getitem for user in node.users):
            continue
        first = node.prev
        with graph.inserting_before(node):
            result = decomposition(*map_arg(node.args, traced), **map_arg(node.kwargs, traced))
            if result is None:
                continue
            uses = (
                {node: result}
                if is_tensor(node)
                else {user: result[user.args[1]] for user in node.users}
            )
            for old, new in uses.items():
                if new is not None:
                    same_layout = not is_contiguous(old) or is_contiguous(new.node)
                    old.replace_all_uses_with((new if same_layout else new.contiguous()).node)
        added = [new for new in graph.nodes if first < new < node]
        for old in list(node.users):
            erase(old)
        erase(node)
        erase_unused(reversed(added))
