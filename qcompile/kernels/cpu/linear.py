"""Rotated int8 linear layers."""

import torch
from torch import Tensor

from ...torch_internals import address
from ..int8 import Int8Linear
from . import memory
from .native import NativeKernel, element_type, module


class NativeInt8(Int8Linear, NativeKernel):
    """The constant is the panels of csrc/int8_panels.h, as bytes."""

    def __init__(self, isa: str, activation_scheme: str) -> None:
        super().__init__(f"cpu_{{}}_{isa}", activation_scheme)
        self.isa = isa

    def prepare(self, weight: Tensor) -> Tensor:
        if 1 not in weight.stride():
            weight = weight.contiguous()
        matrix = module().Matrix(
            address(weight), element_type(weight.dtype), *weight.shape, *weight.stride()
        )
        panels = memory.allocate(self.target.packed_size(*weight.shape))
        self.target.pack(matrix, address(panels), torch.get_num_threads())
        return panels
