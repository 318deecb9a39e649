"""LayerNorm, RMSNorm and batch norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...passes.graph import nodes
from ..sizes import Size
from ..values import Result, Table, View, Wanted, expect
from .step import Filled, Step


@dataclass(frozen=True)
class Normalization:
    """LayerNorm if `centered`, else RMSNorm, over the last dimension."""

    centered: bool
    epsilon: float
    weight_offset: float
    weight: Table | None
    bias: Table | None

    def check(self, size: Size) -> None:
        for vector in (self.weight, self.bias):
            expect("a norm's weight or bias", vector, [size])

    def apply(self: Filled, x: Tensor) -> Tensor:
        return nodes.norm(x, nodes.Norm(dtype=torch.float32, **vars(self)))


@dataclass(frozen=True)
class BatchNorm:
    """With fixed statistics, and channels last. An absent vector changes nothing."""

    epsilon: float
    mean: Table | None
    variance: Table | None
    weight: Table | None
    bias: Table | None

    def check(self, channels: Size) -> None:
        for vector in (self.mean, self.variance, self.weight, self.bias):
            expect("a batch norm's vector", vector, [channels])

    def apply(self: Filled, x: Tensor, groups: int = 0) -> Tensor:
        return nodes.channel_norm(x.float(), nodes.BatchNorm(**vars(self)), groups)


@dataclass(frozen=True)
class Norm(Step):
    """`norm(input) + residual`, each of [rows, groups, size]."""

    input: View
    norm: Normalization
    residual: View | None
    output: Result
    wanted: Wanted = None

    def check(self) -> None:
        expect("the input", self.input, [None] * 3)
        self.norm.check(self.input.shape[2])
        expect("the residual", self.residual, self.input.shape)
        expect("the result", self.output, self.input.shape)
        expect("the wanted rows", self.wanted, self.input.shape[:1], [torch.bool])

    def compute(self: Filled) -> None:
        y = self.norm.apply(self.input)
        self.output.copy_(y if self.residual is None else y + self.residual)
