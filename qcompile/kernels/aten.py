"""Kernels made of torch's own operators, for when the native ones cannot run."""

import torch
from torch import Tensor

from ..formats import int8, packing, product
from ..formats.format import Quantized
from ..passes.sites import LinearSite
from .interface import Kernel, Refusal, refuse_dtype
from .quantized import SCHEMES, PackedKernel, QuantizedKernel


class AtenInt8(QuantizedKernel):
    def lay_out(self, weight: Quantized) -> tuple[Tensor, Tensor]:
        return weight.codes, weight.scales.squeeze(1)

    def __call__(self, x: Tensor, constant: tuple[Tensor, Tensor], bias: Tensor | None) -> Tensor:
        codes, scales = constant
        tokens = int8.quantize_tokens(x.reshape(-1, x.shape[-1]), self.wide_peak)
        y = torch._int_mm(tokens.codes, codes.T) * scales
        wide = tokens.remainders.any(-1).nonzero().squeeze(-1)
        if len(wide):
            y[wide] += (
                torch._int_mm(tokens.remainders[wide], codes.T) * scales / int8.REMAINDER_STEPS
            )
        y *= tokens.steps
        return (y if bias is None else y + bias).view(*x.shape[:-1], len(codes))


class AtenGrouped(PackedKernel):
    """Expands the weight to float on every call, so it saves memory but no time."""

    def __call__(self, x: Tensor, constant: Tensor, bias: Tensor | None) -> Tensor:
        weight = packing.unpack(constant, self.layout)
        return product.linear(x, weight, bias, self.activation_scheme)


class AtenFloat(Kernel):
    """Runs the rewritten graph in float, which shows that the rewrites alone change nothing."""

    name = "aten_float"
    format = "float"
    policy = {"weight_dtype": "float"}  # noqa: RUF012
    folds = False

    def can_implement(self, site: LinearSite) -> Refusal | None:
        return refuse_dtype(site)


KERNELS = [
    *(AtenInt8("aten_{}", "int8", scheme) for scheme in SCHEMES),
    *(
        AtenGrouped("aten_{}", codes, scheme)
        for codes in ("uint4", "uint8", "fp8")
        for scheme in SCHEMES
    ),
    AtenFloat(),
]
