"""Kernels made of torch's own operators, for when the native ones cannot run."""

import torch
from torch import Tensor

from ..formats import int8
from ..passes.sites import LinearSite
from .int8 import SCHEMES, Int8Linear
from .interface import Kernel, Refusal, refuse_dtype


class AtenInt8(Int8Linear):
    def prepare(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = int8.quantize(weight)
        return codes, scales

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


class AtenFloat(Kernel):
    """Runs the rewritten graph in float, which shows that the rewrites alone change nothing."""

    name = "aten_float"
    format = "float"
    policy = {"weight_dtype": "float"}  # noqa: RUF012
    folds = False

    def can_implement(self, site: LinearSite) -> Refusal | None:
        return refuse_dtype(site)


KERNELS = [*(AtenInt8("aten_{}", scheme) for scheme in SCHEMES), AtenFloat()]
