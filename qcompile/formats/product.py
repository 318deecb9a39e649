"""The product with a quantized weight, in plain PyTorch: what every kernel must match."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from . import int8
from .conditioning import Conditioning
from .format import Format, Quantized
from .rotation import pad, rotate
from .rounding import code_values, fp8_codes, in_groups


def activation_span(format: Format) -> int:
    """How many channels of an input share a scale, for any format but int8."""
    if format.codes == "fp8":
        return 128
    # Only a rotation keeps an outlier from taking the precision of a long span.
    return format.group_size if format.rotated and format.group_size in (64, 128) else 32


def arranged(x: Tensor, format: Format, order: Tensor | None) -> Tensor:
    """An input in float32, with its channels as those of the codes."""
    x = x if order is None else x[..., order]
    return rotate(x) if format.rotated else pad(x.float())


def rounded_input(x: Tensor, weight: Quantized, activation_scheme: str) -> Tensor:
    """The float32 values that multiply the columns of the codes."""
    format = weight.format
    if format.codes == "int8":
        codes, remainders, steps = int8.quantize_tokens(x, int8.WIDE_PEAK[activation_scheme])
        return (codes + remainders / int8.REMAINDER_STEPS) * steps
    x = arranged(x, format, weight.order)
    if activation_scheme == "none":
        return x
    spans = in_groups(x, activation_span(format))
    if format.codes == "fp8":
        codes, steps = fp8_codes(spans)
    else:
        steps = int8.step_for(spans)
        codes = (spans * steps.reciprocal()).round()
    return (codes.float() * steps).flatten(-2)[..., : x.shape[-1]]


def conditioned_product(
    x: Tensor, conditioning: Conditioning | None, multiply: Callable[[Tensor], Tensor]
) -> Tensor:
    """`multiply` is the product with the codes alone."""
    if conditioning is None:
        return multiply(x)
    rest, along = conditioning.split(x)
    return conditioning.complete(multiply(rest), along)


def linear(x: Tensor, weight: Quantized, bias: Tensor | None, activation_scheme: str) -> Tensor:
    """In float32."""
    y = conditioned_product(
        x,
        weight.conditioning,
        lambda rest: F.linear(rounded_input(rest, weight, activation_scheme), code_values(weight)),
    )
    return y if bias is None else y + bias


def linear_gradients(
    gradient: Tensor, x: Any, weight: Callable[[], Tensor], wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of the input, the weight and the bias, straight through any rounding."""
    rows = gradient.reshape(-1, gradient.shape[-1])
    return (
        gradient @ weight().to(gradient.dtype) if wanted[0] else None,
        rows.T @ x.reshape(-1, x.shape[-1]).to(gradient.dtype) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )
