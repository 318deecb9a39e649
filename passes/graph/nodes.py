"""The canonical nodes. Each is a plain function that computes its meaning in float."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .patches import convolve, pool
from .sites import BatchNorm as BatchNorm
from .sites import Branch as Branch
from .sites import Epilogue as Epilogue
from .sites import Heads as Heads
from .sites import Norm as Norm
from .sites import Pages as Pages
from .sites import Product as Product
from .sites import Scores as Scores
from .sites import Stored as Stored
from .sites import Taps as Taps

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu6": F.relu6,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
}


def activation(x: Tensor, name: str) -> Tensor:
    return ACTIVATIONS[name](x)


def norm(x: Tensor, spec: Norm) -> Tensor:
    weight = None if spec.weight is None else spec.weight.float()
    if weight is not None and spec.weight_offset:
        weight = weight + spec.weight_offset
    bias = None if spec.bias is None else spec.bias.float()
    if spec.centered:
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, spec.epsilon).to(spec.dtype)
    y = F.rms_norm(x.float(), x.shape[-1:], weight, spec.epsilon)
    return (y if bias is None else y + bias).to(spec.dtype).contiguous()


def norm_with_residual(x: Tensor, spec: Norm, residual: Tensor) -> Tensor:
    return (norm(x, spec) + residual).contiguous()


def linear(x: Tensor, product: Product) -> Tensor:
    weight, bias, dtype, multiply = product
    if multiply is None:
        return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    y: Tensor = multiply(x, weight, bias)
    return y.to(dtype).contiguous()


def experts(x: Tensor, product: Product, ends: Tensor) -> Tensor:
    """An MoE's grouped product, with a weight of [experts, out_features, in_features]."""
    weight, _, dtype, multiply = product
    y: Tensor = multiply(x, weight, ends)
    return y.to(dtype)


def fused_linear(x: Tensor, spec: Norm | None, branches: Sequence[Branch]) -> list[Tensor]:
    """Each branch's result, and then the normalized input if there is a norm."""
    if spec is not None:
        x = norm(x, spec)
    results = []
    for branch in branches:
        y = linear(x, branch.product)
        if branch.activation is not None:
            y = activation(y, branch.activation)
        if branch.gate is not None:
            y = y * linear(x, branch.gate)
        if branch.residual is not None:
            y = y + branch.residual
        results.append(y.to(branch.dtype).contiguous())
    return results if spec is None else [*results, x]


def fused_linear_by(kernel: Callable[..., list[Tensor] | None]) -> Callable[..., list[Tensor]]:
    """`fused_linear`, for the calls that a kernel declines."""

    def run_step(x: Tensor, spec: Norm | None, branches: Sequence[Branch]) -> list[Tensor]:
        if (results := kernel(x, spec, branches)) is None:
            return fused_linear(x, spec, branches)
        # A compiler drops the norm where nothing else reads it.
        return results if spec is None else [*results, norm(x, spec)]

    return run_step


def convolution(
    x: Tensor, product: Product, taps: Sequence[Taps], groups: int, epilogue: Epilogue
) -> Tensor:
    """Channels are last in the input and the result, as in the next two nodes."""
    y = convolve(x, product, taps, groups)
    y = y if epilogue.batch_norm is None else channel_norm(y, epilogue.batch_norm)
    y = y if epilogue.activation is None else activation(y, epilogue.activation)
    y = y if epilogue.residual is None else y + epilogue.residual
    return (y.relu() if epilogue.rectified else y).contiguous()


def pooling(x: Tensor, taps: Sequence[Taps], kind: str) -> Tensor:
    """`kind` is `max`, `mean` or `mean_with_padding`."""
    return pool(x, taps, kind).contiguous()


def channel_norm(x: Tensor, spec: BatchNorm, groups: int = 0, then: str | None = None) -> Tensor:
    """Batch norm or, with `groups`, group norm. `then` names an activation."""
    epsilon, *vectors = spec
    mean, variance, weight, bias = (None if v is None else v.float() for v in vectors)
    y = x.float().movedim(-1, 1)
    if groups:
        y = torch.group_norm(y.contiguous(), groups, weight, bias, epsilon)
    else:
        mean = y.new_zeros(y.shape[1]) if mean is None else mean
        variance = y.new_ones(y.shape[1]) if variance is None else variance
        y = torch.batch_norm(y, weight, bias, mean, variance, False, 0.0, epsilon, False)
    y = y if then is None else activation(y, then)
    return y.movedim(1, -1).to(x.dtype).contiguous()


def rotary(heads: Heads, dtype: torch.dtype) -> Tensor:
    return heads.token_major(dtype)


def attention(
    query: Heads, keys: tuple[Heads, Heads] | Pages, scores: Scores, dtype: torch.dtype
) -> Tensor:
    """Returns [batch, tokens, heads, size]. Consecutive query heads share a key head."""
    q = query.rotated().to(dtype)
    pair = (
        torch.ops.qcompile.cache_read(*keys)
        if isinstance(keys, Pages)
        else map(Heads.rotated, keys)
    )
    k, v = (x.to(dtype) for x in pair)
    if scores.window is not None:
        keep = _band(q, k, *scores.window)
        scores = scores._replace(keep=keep if scores.keep is None else keep & scores.keep)
    if scores.from_end and isinstance(keys, Pages):
        keep = k.new_ones(k.shape[2], dtype=torch.bool) if scores.keep is None else scores.keep
        keep = torch.ops.qcompile.causal_mask(keys.lengths, q.shape[2], keep)
        scores = scores._replace(keep=keep, causal=False)
    masks = [scores.bias is not None, scores.keep is not None, scores.causal]
    is_plain = (
        sum(masks) < 2 and scores.fill == -math.inf and not (scores.causal and scores.from_end)
    )
    if scores.soft_cap or scores.nan_if_empty or scores.sinks is not None or not is_plain:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        y = _softmax(q @ k.mT, scores).to(dtype) @ v
    else:
        mask = scores.keep if scores.bias is None else scores.bias
        y = F.scaled_dot_product_attention(
            q,
            k,
            v,
            mask,
            is_causal=scores.causal,
            scale=scores.scale,
            enable_gqa=bool(q.shape[1] != k.shape[1]),
        )
    return y.transpose(1, 2).contiguous()


def attention_by(kernel: Callable[..., Tensor | None]) -> Callable[..., Tensor]:
    """`attention`, for the calls that a kernel declines."""

    def attend(*arguments: Any) -> Tensor:
        return attention(*arguments) if (y := kernel(*arguments)) is None else y

    return attend


def _band(query: Tensor, key: Tensor, first: int | None, last: int | None) -> Tensor:
    queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
    ahead = keys - queries[:, None]
    return (True if first is None else ahead >= first) & (True if last is None else ahead <= last)  # type: ignore[return-value]


def _softmax(products: Tensor, scores: Scores) -> Tensor:
    x = products.float() * scores.scale
    if scores.soft_cap:
        x = torch.tanh(x / scores.soft_cap) * scores.soft_cap
    if scores.bias is not None:
        x = x + scores.bias
    if scores.keep is not None:
        x = torch.where(scores.keep, x, scores.fill)
    if scores.causal:
        last = x.shape[-1] - x.shape[-2] if scores.from_end else 0
        x = torch.where(_band(x, x.mT, None, last), x, -math.inf)
    if scores.sinks is not None:
        sinks = scores.sinks[:, None, None].expand(*x.shape[:-1], 1)
        return torch.cat([x, sinks], -1).softmax(-1)[..., :-1]
    weights = x.softmax(-1)
    return weights if scores.nan_if_empty else torch.where(x.isneginf().all(-1, True), 0, weights)


CANONICAL = frozenset(
    {activation, norm, norm_with_residual, linear, experts, fused_linear, rotary, attention}
    | {convolution, pooling, channel_norm}
)
