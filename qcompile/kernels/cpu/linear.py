"""Linear layers in every format, straight from the packed bytes."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ...formats import packing
from ...formats.format import Format, Layout
from ...formats.rounding import conditioning_for
from ...passes.graph.sites import Branch, Product
from ...torch_internals.tensors import address
from ..quantized import PackedKernel
from . import memory, single
from .native import NativeKernel, element_type, module


def allocate_packed(layout: Layout) -> Tensor:
    return _allocate(*packing.packed_shape(layout))


def _allocate(*shape: int) -> Tensor:
    return memory.allocate(math.prod(shape)).view(packing.DTYPE).view(shape)


class NativeLinear(PackedKernel, NativeKernel):
    def __init__(self, isa: str, codes: str, activation_scheme: str) -> None:
        super().__init__(f"cpu_{{}}_{isa}", codes, activation_scheme)
        self.isa = isa

    def round_to_nearest(self, weight: Tensor) -> Tensor:
        format, matrices = self.layout.format, weight if weight.dim() == 3 else weight[None]
        chosen = [conditioning_for(matrix, format) for matrix in matrices]
        # Nothing but this kernel reads a constant, so it needs no room that it does not use.
        room = () if self.stored else (max(map(packing.part_count, chosen)),)
        packed = _allocate(len(matrices), *packing.packed_shape(self.layout, *room))
        pack_panels = self._pack_int8 if format.codes == "int8" else packing.pack_panels
        for to, matrix, conditioning in zip(packed, matrices, chosen, strict=True):
            packing.fill(to, matrix, format, conditioning, pack_panels)
        return packed if weight.dim() == 3 else packed[0]

    def _pack_int8(self, weight: Tensor, _: Format, packed: Tensor) -> None:
        if 1 not in weight.stride():
            weight = weight.contiguous()
        self.target.pack(_matrix(weight), address(packed), torch.get_num_threads())

    def read_rows(self, packed: Tensor, rows: Tensor) -> Tensor:
        """Some output channels of an int8 weight, in float32."""
        numbers, (format, out_features, in_features) = rows.flatten().tolist(), self.layout
        result = torch.empty(*rows.shape, in_features, dtype=torch.float32, device="cpu")
        matrix = _matrix(result.view(-1, in_features))
        self.target.unpack(address(packed), out_features, format.conditioned, numbers, matrix)
        return result

    def __call__(self, x: Tensor, constant: Tensor, bias: Tensor | None) -> Tensor:
        branch = Branch(Product(constant, bias, x.dtype), x.dtype)
        widths = [self.layout.out_features]
        return single.run(single.Call.fused_linear, self, x, None, [branch], widths)[0]

    def multiply_experts(self, x: Tensor, constant: Tensor, ends: Tensor) -> Tensor:
        """Rows past the last end belong to another rank's experts, and give zero."""
        bounds, x = [0, *ends.tolist()], x.contiguous()
        if bounds != sorted(bounds) or bounds[-1] > len(x) or len(ends) != len(constant):
            raise ValueError(f"the experts' ends must rise to at most {len(x)}, got {bounds[1:]}")
        y = x.new_empty(len(x), self.layout.out_features)
        if bounds[-1] < len(x):
            y[bounds[-1] :] = 0
        program = single.product_program(self, x.dtype, *self.layout[1:])
        y_at, x_at, weight_at = map(_row_addresses, (y, x, constant))
        for expert, (first, end) in enumerate(itertools.pairwise(bounds)):
            if first < end:
                program.run_at([y_at[first], x_at[first], weight_at[expert]], [], end - first, 1)
        return y


def _row_addresses(dense: Tensor) -> range:
    start = address(dense)
    return range(start, start + dense.nbytes, dense.shape[1:].numel() * dense.element_size())


def _matrix(tensor: Tensor) -> Any:
    return module().Matrix(
        address(tensor), element_type(tensor.dtype), *tensor.shape, *tensor.stride()
    )
