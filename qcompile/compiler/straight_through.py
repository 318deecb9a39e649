"""`quantize_training`: a serving kernel forward, and gradients straight through its rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formats import packing, rounding
from ..formats.product import linear_gradients
from ..kernels.interface import Kernel
from ..kernels.quantized import PackedKernel


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None,
        constant: Any, kernel: Kernel, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.constant, ctx.kernel = constant, kernel
        # Autograd forbids changing a view that a function returns, as `relu_` would.
        return kernel(x, constant, bias).to(dtype).contiguous().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors

        def served() -> Any:
            if not isinstance(ctx.kernel, PackedKernel):
                return weight
            return rounding.dequantize(packing.unpack(ctx.constant, ctx.kernel.layout))

        return *linear_gradients(gradient, x, served, ctx.needs_input_grad), None, None, None


def straight_through(kernel: Kernel, dtype: torch.dtype) -> Callable[..., Any]:
    def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, constant: Any) -> Any:
        return _StraightThrough.apply(x, weight, bias, constant, kernel, dtype)  # type: ignore[no-untyped-call]

    return quantized_linear
