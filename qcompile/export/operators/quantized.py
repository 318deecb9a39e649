"""The operators of a model that holds packed weights. They work with or without compilation."""

from typing import Any

import torch
from torch import Tensor

from ...formats import packing, product, rounding
from ...formats.format import Layout
from ...formats.table import parse_format
from ...kernels.quantized import SCHEMES
from ...kernels.registry import packed_kernel
from .library import LIBRARY, expect, operator


def check_weight(weight: Tensor, format: str, out_features: int, in_features: int) -> Layout:
    if min(out_features, in_features) < 1:
        raise ValueError(f"a weight must have channels, got {out_features} x {in_features}")
    layout = Layout(parse_format(format), int(out_features), int(in_features))
    packing.check_packed(weight, layout)
    return layout


def check_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None,
    format: str, out_features: int, in_features: int, activation_scheme: str,
) -> Layout:  # fmt: skip
    if activation_scheme not in SCHEMES:
        raise ValueError(f"activation_scheme must be dynamic or none, got {activation_scheme!r}")
    expect("the input", x, (*x.shape[:-1], in_features), weight.device)
    if bias is not None:
        expect("the bias", bias, (out_features,), weight.device)
    return check_weight(weight, format, out_features, in_features)


def _fake_linear(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], check_linear(x, *arguments).out_features)


@operator(
    "quantized_linear(Tensor x, Tensor weight, Tensor? bias, str format, int out_features, "
    "int in_features, str activation_scheme) -> Tensor",
    _fake_linear,
)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """`x @ W.T + bias` in the dtype of `x`, where `weight` is the packed bytes of `W`."""
    layout, scheme = check_linear(x, weight, bias, *settings), settings[-1]
    if (kernel := packed_kernel(layout, scheme, x.device)) is None:
        y = product.linear(x, packing.unpack(weight.contiguous(), layout), bias, scheme)
    else:
        y = kernel(x, weight.contiguous(), bias)
    return y.to(x.dtype).contiguous()


def _check_rows(weight: Tensor, rows: Tensor | None, *settings: Any) -> Layout:
    if rows is not None:
        expect("rows", rows, rows.shape, weight.device, (torch.int64, torch.int32))
    return check_weight(weight, *settings)


def _fake_dequantize(weight: Tensor, rows: Tensor | None, *settings: Any) -> Tensor:
    _, out_features, in_features = _check_rows(weight, rows, *settings)
    leading = (out_features,) if rows is None else rows.shape
    return weight.new_empty(*leading, in_features, dtype=torch.float32)


@operator(
    "dequantize(Tensor weight, Tensor? rows, str format, int out_features, int in_features) "
    "-> Tensor",
    _fake_dequantize,
)
def _dequantize(weight: Tensor, rows: Tensor | None, *settings: Any) -> Tensor:
    """The packed matrix in float32, or the rows of it that an integer tensor of any shape names."""
    layout, weight = _check_rows(weight, rows, *settings), weight.contiguous()
    if rows is None:
        return rounding.dequantize(packing.unpack(weight, layout)).contiguous()
    kernel = packed_kernel(layout, "dynamic", weight.device)
    if kernel is not None and kernel.converts_rows:
        return kernel.read_rows(weight, rows)
    if ((rows < 0) | (rows >= layout.out_features)).any():
        raise IndexError(f"index out of range in a table of {layout.out_features} rows")
    values = rounding.dequantize(packing.unpack(weight, layout, rows.flatten()))
    return values.contiguous().view(*rows.shape, layout.in_features)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.layout = inputs[3:6]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The float weight lives only for its product."""

    def weight() -> Any:
        return torch.ops.qcompile.dequantize(*ctx.saved_tensors, None, *ctx.layout)

    return (
        *product.linear_gradients(gradient, None, weight, ctx.needs_input_grad),
        None,
        None,
        None,
        None,
    )


torch.library.register_autograd(
    "qcompile::quantized_linear", _backward, setup_context=_remember, lib=LIBRARY
)
