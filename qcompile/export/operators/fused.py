"""The operators of an exported program: one fused step each, on any CPU.

Each takes its tensors as a list, and the rest of its arguments as JSON that refers to that list.
Exported programs store this JSON, so a field keeps its name and its meaning.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats.format import Layout
from ...kernels.cpu import single
from ...kernels.cpu.native import NativeKernel
from ...kernels.interface import FLOATS
from ...kernels.registry import kernel_for
from ...passes.graph import nodes
from ...passes.graph.sites import AttentionSite, Branch, Heads, Norm, Product, Scores, Stored
from .library import expect, operator
from .quantized import check_linear, linear_kernel

_RECORDS: dict[str, Any] = {
    record.__name__: record for record in (Branch, Heads, Norm, Product, Scores, Stored)
}
_MOST_KEYS = 2**31
_plans: dict[Any, Any] = {}
_DTYPES = {str(dtype): dtype for dtype in FLOATS}


def encode(arguments: Sequence[Any], tensor_type: type) -> tuple[list[Any], str]:
    """An operator's two arguments for those of the canonical node of its name."""
    tensors: list[Any] = []

    def plain(value: Any) -> Any:
        if isinstance(value, tensor_type):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if type(value) in _RECORDS.values():
            fields = {name: plain(field) for name, field in value._asdict().items()}
            return {"record": type(value).__name__, **fields}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return tensors, json.dumps(plain(arguments), separators=(",", ":"))


def _decode(tensors: Sequence[Any], settings: str) -> Any:
    def revive(entry: dict[str, Any]) -> Any:
        if "record" in entry:
            return _RECORDS[entry.pop("record")](**entry)
        return tensors[entry["tensor"]] if "tensor" in entry else _DTYPES[entry["dtype"]]

    try:
        return json.loads(settings, object_hook=revive)
    except (LookupError, TypeError) as error:
        raise ValueError(f"the settings do not fit the tensors or this release: {error}") from None


def _check_linear(
    x: Tensor, norm: Norm | None, branches: Sequence[Branch]
) -> list[tuple[Layout, torch.dtype]]:
    """Returns what each result is made from, and its dtype. The normalized input comes last."""
    first, results = branches[0].product.multiply, []
    for product, dtype, activation, gate, residual in branches:
        stored = first._replace(out_features=product.multiply.out_features)
        for factor in filter(None, (product, gate)):
            if factor.multiply != stored:
                raise ValueError(f"fused layers must be alike, got {factor.multiply} and {stored}")
            layout = check_linear(x, factor.weight, factor.bias, *stored)
        if activation is not None and activation not in nodes.ACTIVATIONS:
            raise ValueError(f"there is no activation {activation!r}")
        if residual is not None:
            expect("the residual", residual, (*x.shape[:-1], layout.out_features), x.device)
        results.append((layout, dtype))
    if norm is not None:
        for vector in (norm.weight, norm.bias):
            if vector is not None:
                expect("a norm's weight or bias", vector, (layout.in_features,), x.device)
        results.append((layout._replace(out_features=layout.in_features), norm.dtype))
    return results


def _fake_linear(tensors: list[Tensor], settings: str) -> list[Tensor]:
    x, norm, branches = _decode(tensors, settings)
    return [
        x.new_empty(*x.shape[:-1], layout.out_features, dtype=dtype)
        for layout, dtype in _check_linear(x, norm, branches)
    ]


def _plan_linear(call: single.Call, x: Tensor, norm: Norm | None, branches: list[Branch]) -> Any:
    layouts = [layout for layout, _ in _check_linear(x, norm, branches)]
    kernel = linear_kernel(layouts[0], branches[0].product.multiply.activation_scheme, x.device)
    if not isinstance(kernel, NativeKernel):
        return None
    return call.fused_linear(kernel, x, norm, branches, [part.out_features for part in layouts])


def _check_attention(query: Heads, keys: Sequence[Heads], scores: Scores) -> list[int]:
    """Returns the result's shape."""
    (key, value), device = (heads.tensor for heads in keys), query.tensor.device
    expect("the query", query.tensor, (None,) * 4, device)
    batch, heads, tokens, size = query.tensor.shape
    expect("the key", key, (batch, None, None, size), device)
    expect("the value", value, (*key.shape[:3], None), device)
    if 0 in (heads, key.shape[1], size, value.shape[3]) or heads % key.shape[1]:
        raise ValueError(f"a query of {query.tensor.shape} cannot attend to {key.shape}")
    if key.shape[2] > _MOST_KEYS:
        raise ValueError(f"attention takes at most {_MOST_KEYS} keys, got {key.shape[2]}")
    if scores.from_end and key.shape[2] < tokens:
        raise ValueError(f"{tokens} queries cannot be the last of {key.shape[2]} keys")
    for tensor, cos, sin in (query, *keys):
        if cos is not None or sin is not None:
            if (turned := cos.shape[-1]) % 2 or not 0 < turned <= tensor.shape[3]:
                raise ValueError(f"cannot turn {turned} of {tensor.shape[3]} channels")
            for table in (cos, sin):
                expect("a rotary table", table, (*table.shape[:-1], turned), device)
                table.expand(*tensor.shape[:3], turned)
    for mask, dtypes in ((scores.bias, FLOATS), (scores.keep, (torch.bool,))):
        if mask is not None:
            expect("a mask", mask, mask.shape, device, dtypes)
            mask.expand(batch, heads, tokens, key.shape[2])
    return [batch, tokens, heads, value.shape[3]]


def _fake_attention(tensors: list[Tensor], settings: str) -> list[Tensor]:
    query, keys, scores, dtype, _ = _decode(tensors, settings)
    return [tensors[0].new_empty(_check_attention(query, keys, scores), dtype=dtype)]


def _plan_attention(
    call: single.Call, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype, format: str
) -> Any:
    site = AttentionSite(query.tensor.shape[-1], _check_attention(query, keys, scores)[-1], dtype)
    kernel = kernel_for(site, query.tensor.device, attention_dtype=format)
    if not isinstance(kernel, NativeKernel):
        return None
    return call.attention(kernel, query, keys, scores, dtype)


def _define(
    name: str, fake: Callable[..., Any], plan: Callable[..., Any], reference: Callable[..., Any]
) -> None:
    """Checking and planning take longer than a small step, so they are done once per signature."""

    @operator(f"{name}(Tensor[] tensors, str settings) -> Tensor[]", fake)
    def run(tensors: list[Tensor], settings: str) -> Any:
        signature = name, settings, *[(x.dtype, x.shape, x.is_cpu) for x in tensors]
        if (planned := _plans.get(signature)) is None:
            if len(_plans) > 4096:
                _plans.clear()
            # Each position gets an object of its own, as the next call may not repeat a tensor.
            distinct = [x.detach() for x in tensors]
            planned = plan(single.Call(distinct), *_decode(distinct, settings))
            planned = _plans[signature] = planned or functools.partial(reference, settings=settings)
        return planned(tensors)


def _reference_linear(tensors: list[Tensor], settings: str) -> list[Tensor]:
    return nodes.fused_linear(*_decode(tensors, settings))


def _reference_attention(tensors: list[Tensor], settings: str) -> list[Tensor]:
    return [nodes.attention(*_decode(tensors, settings)[:4])]


_define("fused_linear", _fake_linear, _plan_linear, _reference_linear)
_define("attention", _fake_attention, _plan_attention, _reference_attention)
