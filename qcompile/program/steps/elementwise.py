"""Steps that make each element from the same element of their operands."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...passes.graph.nodes import ACTIVATIONS
from ..sizes import Size
from ..values import NUMBERS, Result, View, expect, require
from .step import Filled, Step

_Operations = dict[str, tuple[int, Callable[..., Tensor]]]
"""By name: the count of operands, and the reference."""

_COMMON: _Operations = {
    "copy": (1, lambda x: x),
    "abs": (1, torch.abs),
    **{
        name: (2, getattr(operator, name)) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le")
    },
    "maximum": (2, torch.maximum),
    "minimum": (2, torch.minimum),
    "where": (3, lambda condition, a, b: torch.where(condition != 0, a, b)),
}
INTEGER_OPERATIONS: _Operations = _COMMON | {"floor_divide": (2, operator.floordiv)}
FLOAT_OPERATIONS: _Operations = {
    **_COMMON,
    "div": (2, operator.truediv),
    **{
        n: (1, getattr(torch, n)) for n in ("sqrt", "rsqrt", "exp", "tanh", "sigmoid", "cos", "sin")
    },
    **{name: (1, function) for name, function in ACTIVATIONS.items()},
}


@dataclass(frozen=True)
class Real:
    value: float


@dataclass(frozen=True)
class Integer:
    value: Size


Operand = View | Real | Integer


@dataclass(frozen=True)
class Elementwise(Step):
    """Converts its operands to float32 or int64, and the result to the output's type."""

    operation: str
    in_float: bool
    operands: tuple[Operand, ...]
    output: Result

    def _definition(self) -> tuple[int, Callable[..., Tensor]] | None:
        return (FLOAT_OPERATIONS if self.in_float else INTEGER_OPERATIONS).get(self.operation)

    def check(self) -> None:
        known, count = self._definition(), len(self.operands)
        require(
            known and known[0] == count, f"no operation {self.operation} takes {count} operands"
        )
        if self.operation == "floor_divide":
            divisor = (
                getattr(self.operands[1], "value", 0) if type(self.operands[1]) is Integer else 0
            )
            require(
                isinstance(divisor, int) and divisor > 0, "the divisor must be fixed and positive"
            )
        for view in (self.output, *self.operands):
            if isinstance(view, View):
                expect("an operand", view, self.output.shape, NUMBERS, None)

    def compute(self: Filled) -> None:
        dtype = torch.float32 if self.in_float else torch.int64

        def converted(x: Any) -> Tensor:
            return (
                x.to(dtype)
                if isinstance(x, Tensor)
                else self.output.new_tensor(x.value, dtype=dtype)
            )

        self.output.copy_(self._definition()[1](*map(converted, self.operands)))


@dataclass(frozen=True)
class Positions(Step):
    """`start`, and the integers after it."""

    by_rows: ClassVar[bool] = False

    start: Size
    output: Result

    def check(self) -> None:
        expect("the positions", self.output, [None], NUMBERS, None)

    def compute(self: Filled) -> None:
        self.output.copy_(torch.arange(self.start, self.start + len(self.output)))
