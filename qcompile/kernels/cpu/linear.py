"""Rotated int8 linear layers."""

import functools

import torch
from torch import Tensor

from ...torch_internals import address
from ..int8 import Int8Linear
from . import memory
from .native import NativeKernel, element_type, module
from .program import Operands, Program

_SHAPE_BYTES = 16


class NativeInt8(Int8Linear, NativeKernel):
    """The constant is bytes: the panels of csrc/int8_panels.h, then the weight's shape as int64."""

    layout_version = 2

    def __init__(self, isa: str, activation_scheme: str) -> None:
        super().__init__(f"cpu_{{}}_{isa}", activation_scheme)
        self.isa = isa

    def prepare(self, weight: Tensor) -> Tensor:
        if 1 not in weight.stride():
            weight = weight.contiguous()
        matrix = module().Matrix(
            address(weight), element_type(weight.dtype), *weight.shape, *weight.stride()
        )
        panels = memory.allocate(self.target.packed_size(*weight.shape) + _SHAPE_BYTES)
        self.target.pack(matrix, address(panels), torch.get_num_threads())
        _shape_in(panels).copy_(torch.tensor(weight.shape, device="cpu"))
        return panels

    def __call__(self, x: Tensor, constant: Tensor, bias: Tensor | None) -> Tensor:
        rows, columns = _shape_in(constant).tolist()
        if x.shape[-1:] != (columns,) or (bias is not None and bias.shape != (rows,)):
            found = f"{list(x.shape)}" + ("" if bias is None else f" and {list(bias.shape)}")
            raise ValueError(
                f"a {rows} x {columns} weight cannot take an input and bias of {found}"
            )
        program = _one_product(self, rows, columns, x.dtype, None if bias is None else bias.dtype)
        inputs = [x, constant] if bias is None else [x, constant, bias]
        return program.run(x.numel() // columns, 1, [(*x.shape[:-1], rows)], inputs, [])[0]


def _shape_in(constant: Tensor) -> Tensor:
    return constant[-_SHAPE_BYTES:].view(torch.int64)


@functools.lru_cache(maxsize=256)
def _one_product(
    kernel: NativeInt8, rows: int, columns: int, dtype: torch.dtype, bias_dtype: torch.dtype | None
) -> Program:
    native, operands = module(), Operands([dtype])
    x = native.Rows(operands.contiguous("x"), False, element_type(dtype), columns)
    panels, bias = operands.constant("panels"), None
    if bias_dtype is not None:
        bias = native.Rows(operands.contiguous("bias"), False, element_type(bias_dtype), rows)
    y = native.Rows(0, False, element_type(dtype), rows)
    branch = native.Branch(native.Product(panels, bias), native.Activation.none, None, None, y)
    step = native.LinearStep(x, None, None, [branch], kernel.wide_peak)
    return Program(kernel.target, [step], 0, operands)
