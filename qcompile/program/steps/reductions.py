"""Steps that work along one dimension: pooling, and the parts of an MoE's router."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from ..sizes import Size
from ..values import FLOATS, INTEGERS, NUMBERS, Result, View, expect, require
from .step import Filled, Step


@dataclass(frozen=True)
class Reduce(Step):
    """From [rows, length, columns] to [rows, 1, columns]. `norm` is the Euclidean one."""

    reduction: Literal["sum", "mean", "amax", "norm"]
    input: View
    output: Result

    def check(self) -> None:
        counts = self.reduction in ("sum", "amax")
        expect("the input", self.input, [None] * 3, NUMBERS if counts else FLOATS, None)
        rows, _, columns = self.input.shape
        expect("the result", self.output, [rows, 1, columns], NUMBERS, None)

    def compute(self: Filled) -> None:
        x = self.input.float() if self.input.is_floating_point() else self.input.long()
        self.output.copy_(getattr(x, self.reduction)(dim=1, keepdim=True))


@dataclass(frozen=True)
class Scan(Step):
    """Along each row of a matrix."""

    scan: Literal["cumsum", "softmax"]
    input: View
    output: Result

    def check(self) -> None:
        dtypes = NUMBERS if self.scan == "cumsum" else FLOATS
        expect("the input", self.input, [None, None], dtypes, None)
        expect("the result", self.output, self.input.shape, NUMBERS, None)

    def compute(self: Filled) -> None:
        x = self.input.float() if self.input.is_floating_point() else self.input.long()
        self.output.copy_(getattr(x, self.scan)(1))


@dataclass(frozen=True)
class Sort(Step):
    """Each row's first elements, as many as the results hold. Equal ones keep their order."""

    input: View
    descending: bool
    output: Result
    positions: Result

    def check(self) -> None:
        expect("the input", self.input, [None, None], NUMBERS, None)
        expect("the result", self.output, [self.input.shape[0], None], NUMBERS, None)
        expect("the positions", self.positions, self.output.shape, INTEGERS, None)

    def bounds(self) -> dict[Size, str]:
        return {self.input.shape[1] - self.output.shape[1]: "a row has too few elements to take"}

    def compute(self: Filled) -> None:
        values, positions = self.input.sort(dim=1, descending=self.descending, stable=True)
        self.output.copy_(values[:, : self.output.shape[1]])
        self.positions.copy_(positions[:, : self.output.shape[1]])


@dataclass(frozen=True)
class Histogram(Step):
    """As `torch.histc` of a vector, with as many bins as the output has."""

    by_rows: ClassVar[bool] = False

    input: View
    low: float
    high: float
    output: Result

    def check(self) -> None:
        require(-1e30 < self.low < self.high < 1e30, f"no bins lie from {self.low} to {self.high}")
        for view in (self.input, self.output):
            expect("a histogram's vector", view, [None], FLOATS, None)

    def compute(self: Filled) -> None:
        self.output.copy_(torch.histc(self.input.float(), len(self.output), self.low, self.high))
