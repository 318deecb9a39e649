"""Steps that move elements to or from places that a tensor names."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ..values import INTEGERS, NUMBERS, Result, Table, View, expect, require
from .step import Filled, Step


@dataclass(frozen=True)
class Gather(Step):
    """`table[indices]`, as in an embedding. An index outside the table is an IndexError."""

    table: Table
    indices: tuple[View, ...]
    wraps: bool
    """Whether a negative index counts from the end."""
    output: Result

    def check(self) -> None:
        require(0 < len(self.indices) <= self.table.rank, "the table lacks a dimension to index")
        for index in self.indices:
            expect("an index", index, self.indices[0].shape, INTEGERS, None)
        expect("the table", self.table, self.table.shape, NUMBERS, None)
        shape = *self.indices[0].shape, *self.table.shape[len(self.indices) :]
        expect("the result", self.output, shape, NUMBERS, None)

    def compute(self: Filled) -> None:
        if not self.wraps and any((index < 0).any() for index in self.indices):
            raise IndexError("index out of range in self")
        self.output.copy_(self.table[self.indices])


@dataclass(frozen=True)
class Scatter(Step):
    """`output[index] = input`, for matrices. Rows that `index` leaves out are not written."""

    by_rows: ClassVar[bool] = False

    input: View
    index: View
    output: Result

    def check(self) -> None:
        expect("the input", self.input, [None, None], NUMBERS, None)
        expect("the index", self.index, self.input.shape[:1], INTEGERS, None)
        expect("the result", self.output, [None, self.input.shape[1]], NUMBERS, None)

    def compute(self: Filled) -> None:
        self.output.index_copy_(0, self.index.long(), self.input.to(self.output.dtype))


@dataclass(frozen=True)
class Clear(Step):
    """Writes zeros to the rows of some matrices that are not `wanted`, and leaves the others."""

    wanted: View
    outputs: tuple[Result, ...]

    def check(self) -> None:
        expect("the wanted rows", self.wanted, [None], [torch.bool])
        for output in self.outputs:
            expect("a result", output, [self.wanted.shape[0], None], NUMBERS)

    def compute(self: Filled) -> None:
        for output in self.outputs:
            output.masked_fill_(~self.wanted[:, None], 0)
