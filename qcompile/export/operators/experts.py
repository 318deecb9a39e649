"""The operator of an MoE whose stacked experts are packed."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...formats.format import Layout
from ...kernels.registry import packed_kernel
from .library import LIBRARY, expect, operator
from .quantized import check_linear


def _check(x: Tensor, weight: Tensor, ends: Tensor, *settings: Any) -> Layout:
    expect("the experts' weight", weight, (None, None, None), x.device, (torch.int8,))
    expect("the input", x, (None, None), weight.device)
    expect("the experts' ends", ends, weight.shape[:1], weight.device, (torch.int32,))
    return check_linear(x, weight[0], None, *settings)


def _runs(ends: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those rows."""
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > rows:
        raise ValueError(f"the experts' ends must rise to at most {rows}")
    pairs = enumerate(itertools.pairwise(bounds))
    return ((expert, slice(first, end)) for expert, (first, end) in pairs if first < end)


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape[0], _check(x, *arguments).out_features)


@operator(
    "quantized_experts(Tensor x, Tensor weight, Tensor ends, str format, int out_features, "
    "int in_features, str activation_scheme) -> Tensor",
    _fake,
)
def _experts(x: Tensor, weight: Tensor, ends: Tensor, *settings: Any) -> Tensor:
    """Multiplies the rows up to `ends[i]` by the packed `weight[i]`. Rows past them give zero."""
    layout = _check(x, weight, ends, *settings)
    kernel = packed_kernel(layout, settings[-1], x.device)
    if kernel is not None and kernel.takes_experts:
        return kernel.multiply_experts(x, weight.contiguous(), ends)
    y = x.new_zeros(len(x), layout.out_features)
    for expert, rows in _runs(ends, len(x)):
        y[rows] = torch.ops.qcompile.quantized_linear(x[rows], weight[expert], None, *settings)
    return y


@operator(
    "quantized_experts_backward(Tensor gradient, Tensor weight, Tensor ends, str format, "
    "int out_features, int in_features) -> Tensor",
    lambda gradient, *arguments: gradient.new_empty(gradient.shape[0], arguments[-1]),
)
def _input_gradient(gradient: Tensor, weight: Tensor, ends: Tensor, *layout: Any) -> Tensor:
    """An operator, since a tracer cannot follow a loop over the values of `ends`."""
    result = gradient.new_zeros(len(gradient), layout[-1])
    for expert, rows in _runs(ends, len(gradient)):
        matrix = torch.ops.qcompile.dequantize(weight[expert], None, *layout)
        result[rows] = gradient[rows] @ matrix.to(gradient.dtype)
    return result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.layout = inputs[3:6]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    arguments = gradient, *ctx.saved_tensors, *ctx.layout
    return torch.ops.qcompile.quantized_experts_backward(*arguments), *[None] * 6


torch.library.register_autograd(
    "qcompile::quantized_experts", _backward, setup_context=_remember, lib=LIBRARY
)
