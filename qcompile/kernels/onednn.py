"""int8 products in oneDNN, which torch ships and which uses AMX where the CPU has it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats.format import Quantized
from ..formats.int8 import Int8
from .aten import AtenInt8
from .interface import Device, Refusal
from .quantized import SCHEMES


@dataclass(frozen=True)
class _Prepacked:
    """oneDNN's tensors have no storage, so the constant store must not look inside."""

    codes: Tensor
    zeros: Tensor
    nbytes: int


class OnednnInt8(AtenInt8):
    def is_supported(self, device: Device) -> Refusal | None:
        # Without VNNI, oneDNN's sums saturate at 16 bits.
        if not {"avx512_vnni", "avx_vnni"} & set(device.instruction_sets):
            return Refusal("needs a CPU with AMX or VNNI")
        return None

    def lay_out_codes(self, weight: Quantized) -> tuple[_Prepacked, Tensor]:
        codes, scales = super().lay_out_codes(weight)
        prepacked = torch.ops.onednn.qlinear_prepack(codes, None)
        zeros = torch.zeros(len(codes), dtype=torch.long)
        return _Prepacked(prepacked, zeros, codes.nbytes), scales

    def multiply(self, codes: Tensor, weight: _Prepacked, scales: Tensor) -> Tensor:
        unsigned = codes.view(torch.uint8) ^ 128
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, weight.codes, scales, weight.zeros, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return y


KERNELS = [OnednnInt8("onednn_{}", Int8(), scheme) for scheme in SCHEMES]
