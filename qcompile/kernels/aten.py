"""Kernels made of torch's own operators, for when the native ones cannot run."""

from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..formats import int8, packing, product
from ..formats.format import Quantized
from ..formats.int8 import Int8
from ..formats.table import CODE_TYPES
from ..passes.graph.sites import LinearSite
from .interface import Device, Kernel, Refusal, refuse_dtype
from .quantized import SCHEMES, LibraryKernel, PackedKernel


class AtenInt8(LibraryKernel):
    code_parts = 2

    def lay_out_codes(self, weight: Quantized) -> tuple[Any, Tensor]:
        return weight.codes, weight.scales.squeeze(1)

    def multiply(self, codes: Tensor, weight: Any, scales: Tensor) -> Tensor:
        return torch._int_mm(codes, weight.T) * scales

    def multiply_codes(self, rows: Tensor, *parts: Any) -> Tensor:
        tokens = int8.quantize_tokens(rows, self.wide_peak)
        y = self.multiply(tokens.codes, *parts)
        wide = tokens.remainders.any(-1).nonzero().squeeze(-1)
        if len(wide):
            y[wide] += self.multiply(tokens.remainders[wide], *parts) / int8.REMAINDER_STEPS
        return y.mul_(tokens.steps)


class AtenInt8Xpu(AtenInt8):
    """IPEX has no int8 product for Intel's GPUs, and torch's own reaches them through oneDNN."""

    device_type = "xpu"

    def is_supported(self, device: Device) -> Refusal | None:
        if not device.name:
            return Refusal("needs an Intel GPU")
        found = device.libraries["torch"]
        return None if TorchVersion(found) >= "2.9" else Refusal(f"needs torch 2.9, got {found}")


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


def kernels() -> list[Kernel]:
    """Every type of code in the table has one."""
    on_cpu = [
        (AtenInt8 if code_type == Int8() else AtenGrouped)("aten_{}", code_type, scheme)
        for code_type in CODE_TYPES
        for scheme in SCHEMES
    ]
    on_xpu = [AtenInt8Xpu("aten_{}_xpu", Int8(), scheme) for scheme in SCHEMES]
    return [*on_cpu, *on_xpu, AtenFloat()]
