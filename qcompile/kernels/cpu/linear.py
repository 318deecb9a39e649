"""Linear layers in every format, straight from the packed bytes."""

import math

import torch
from torch import Tensor

from ...formats import packing
from ...formats.format import INT8, Layout
from ...passes.sites import Branch, Product
from ...torch_internals import address
from ..quantized import PackedKernel
from . import memory, single
from .native import NativeKernel, element_type, module


def allocate_packed(layout: Layout) -> Tensor:
    shape = packing.packed_shape(layout)
    return memory.allocate(math.prod(shape)).view(packing.DTYPE).view(shape)


class NativeLinear(PackedKernel, NativeKernel):
    def __init__(self, isa: str, codes: str, activation_scheme: str) -> None:
        super().__init__(f"cpu_{{}}_{isa}", codes, activation_scheme)
        self.isa = isa

    def round_to_nearest(self, weight: Tensor) -> Tensor:
        packed = allocate_packed(self.layout)
        if self.layout.format != INT8:
            return packing.quantize_and_pack(weight, self.layout.format, packed)
        if 1 not in weight.stride():
            weight = weight.contiguous()
        matrix = module().Matrix(
            address(weight), element_type(weight.dtype), *weight.shape, *weight.stride()
        )
        self.target.pack(matrix, address(packed), torch.get_num_threads())
        return packed

    def __call__(self, x: Tensor, constant: Tensor, bias: Tensor | None) -> Tensor:
        branch = Branch(Product(constant, bias, x.dtype), x.dtype)
        widths = [self.layout.out_features]
        return single.run(single.Call.fused_linear, self, x, None, [branch], widths)[0]
