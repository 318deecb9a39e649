"""Linear layers in every format, straight from the packed bytes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...formats import packing
from ...formats.format import CodeType, Format, Layout
from ...formats.int8 import Int8
from ...formats.rounding import conditioning_for
from ...passes.graph.sites import Branch, Product
from ...program import eager
from ...program.provider import Bound
from ...program.sizes import symbol
from ...program.steps.linear import Rounding
from ...program.values import View
from ...program.writer import Writer
from ...torch_internals.tensors import address
from ..quantized import PackedKernel
from . import memory
from .native import NativeKernel, targets


def allocate_packed(layout: Layout, *stack: int) -> Tensor:
    return _allocate(*stack, *packing.packed_shape(layout))


def _allocate(*shape: int) -> Tensor:
    return memory.allocate(math.prod(shape)).view(packing.DTYPE).view(shape)


class NativeLinear(PackedKernel, NativeKernel):
    """Where it `converts_rows`, native code also rounds them."""

    def __init__(self, isa: str, code_type: CodeType, activation_scheme: str) -> None:
        super().__init__(f"cpu_{{}}_{isa}", code_type, activation_scheme)
        self.isa = isa
        self.converts_rows = self.takes_convolutions = code_type == Int8()

    def round_to_nearest(self, weight: Tensor) -> Tensor:
        format, matrices = self.layout.format, weight if weight.dim() == 3 else weight[None]
        chosen = [conditioning_for(matrix, format) for matrix in matrices]
        # Nothing but this kernel reads a constant, so it needs no room that it does not use.
        # A program needs the stride of a stack, whatever the values.
        room = () if self.stored or weight.dim() == 3 else (max(map(packing.part_count, chosen)),)
        packed = _allocate(len(matrices), *packing.packed_shape(self.layout, *room))
        pack_panels = self._pack_int8 if self.converts_rows else packing.pack_panels
        for to, matrix, conditioning in zip(packed, matrices, chosen, strict=True):
            packing.fill(to, matrix, format, conditioning, pack_panels)
        return packed if weight.dim() == 3 else packed[0]

    def _pack_int8(self, weight: Tensor, _: Format, packed: Tensor) -> None:
        if 1 not in weight.stride():
            weight = weight.contiguous()
        targets()[self.isa].pack(_matrix(weight), address(packed), torch.get_num_threads())

    def read_rows(self, packed: Tensor, rows: Tensor) -> Tensor:
        numbers, (format, out_features, in_features) = rows.flatten().tolist(), self.layout
        result = torch.empty(*rows.shape, in_features, dtype=torch.float32, device="cpu")
        matrix = _matrix(result.view(-1, in_features))
        targets()[self.isa].unpack(
            address(packed), out_features, format.conditioned, numbers, matrix
        )
        return result

    def __call__(self, x: Tensor, constant: Tensor, bias: Tensor | None) -> Tensor:
        rows, biases = x.reshape(-1, x.shape[-1]), [] if bias is None else [bias]
        run = _product(self, *self.layout[1:], x.dtype, *(vector.dtype for vector in biases))
        (y,) = run([len(rows)], [rows, *biases], [constant])
        return y.view(*x.shape[:-1], y.shape[1])

    def multiply_experts(self, x: Tensor, constant: Tensor, ends: Tensor) -> Tensor:
        outputs = self.layout.out_features
        return eager.run(self.provider, _write_experts, self.rounding, outputs, x, constant, ends)[
            0
        ]


@functools.lru_cache(1024)
def _product(
    kernel: NativeLinear,
    outputs: int,
    inputs: int,
    dtype: torch.dtype,
    bias: torch.dtype | None = None,
) -> Bound:
    """One program for any count of rows. Equal kernels may differ in their sizes."""
    writer, rows = Writer(), symbol(0)
    x = writer.value("input", dtype, [rows, inputs])
    weight = writer.value("weight", packing.DTYPE, packing.packed_shape(kernel.layout))
    product = Product(weight, bias and writer.value("input", bias, [outputs]), dtype)
    y = writer.value("output", dtype, [rows, outputs])
    writer.linear(kernel.rounding, x, None, [Branch(product, dtype)], {0: y})
    return kernel.provider.load(writer.program(writer.steps, [y.value], 1)[0])(())


def _write_experts(
    writer: Writer, rounding: Rounding, outputs: int, x: View, *rest: View
) -> list[View]:
    y = writer.value("output", x.dtype, [x.shape[0], outputs])
    writer.experts(rounding, x, *rest, y)  # type: ignore[call-arg]
    return [y]


def _matrix(tensor: Tensor) -> dict[str, Any]:
    names = "rows", "columns", "row_stride", "column_stride"
    sizes = dict(zip(names, (*tensor.shape, *tensor.stride()), strict=True))
    return {"address": address(tensor), "type": str(tensor.dtype).removeprefix("torch."), **sizes}
