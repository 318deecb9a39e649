"""An embedding whose table is a packed weight."""

from dataclasses import dataclass
from typing import Any

from ...formats import packing, rounding
from ...formats.format import Layout
from ...formats.int8 import Int8
from ...formats.table import parse_format
from ..values import INTEGERS, Result, Table, View, expect, require
from .linear import Rounding
from .step import Filled, Step


@dataclass(frozen=True)
class Lookup(Step):
    """The values of some rows. An index outside the table is an IndexError."""

    table: Table
    weight_format: str
    rows: int
    indices: View
    output: Result

    def check(self) -> None:
        expect("the indices", self.indices, [None], INTEGERS, None)
        expect("the result", self.output, [self.indices.shape[0], None])
        Rounding(self.weight_format, "none").check(self.table, self.rows, self.output.shape[1])
        format = parse_format(self.weight_format)
        require(
            format.channels == "plain" or format.code_type == Int8(),
            f"no table is read in format {format}",
        )

    def compute(self: Filled) -> None:
        if ((self.indices < 0) | (self.indices >= self.rows)).any():
            raise IndexError("index out of range in self")
        layout = Layout(parse_format(self.weight_format), self.rows, self.output.shape[1])
        self.output.copy_(rounding.dequantize(packing.unpack(self.table, layout, self.indices)))

    def native_fields(self) -> dict[str, Any]:
        described = Rounding(self.weight_format, "none").described(self.output.shape[1])
        return {"format": described["format"]}
