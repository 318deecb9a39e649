"""The product with a quantized weight, in plain PyTorch: what every kernel must match."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .conditioning import Conditioning
from .format import Quantized
from .rounding import code_values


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

    def multiply(rest: Tensor) -> Tensor:
        rounded = weight.format.code_type.round_input(rest, weight, activation_scheme)
        return F.linear(rounded, code_values(weight))

    y = conditioned_product(x, weight.conditioning, multiply)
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
