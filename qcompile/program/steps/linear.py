"""Products with weights. Inputs and results are matrices, with a row for each token."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import int8, packing, product
from ...formats.format import Layout
from ...formats.table import parse_format
from ...passes.graph.nodes import ACTIVATIONS
from ..sizes import Size
from ..values import ProgramError, Result, Table, View, Wanted, expect, require
from .norm import BatchNorm, Normalization
from .step import Filled, Step


@dataclass(frozen=True)
class Rounding:
    """What the weights' bits mean, and how the input is rounded to meet them."""

    format: str
    activation_scheme: Literal["dynamic", "patches", "none"]

    def check(self, weight: View | None, outputs: Size, inputs: Size, *stack: Size) -> None:
        require(type(outputs) is type(inputs) is int, "a packed weight has fixed sizes")
        require(
            self.activation_scheme in int8.WIDE_PEAK, f"no scheme is {self.activation_scheme!r}"
        )
        layout = self._layout(outputs, inputs)
        if (reason := layout.format.code_type.refuse_channels(layout.in_features)) is not None:
            raise ProgramError(reason)
        shape = *stack, *packing.packed_shape(layout)
        expect("a packed weight", weight, shape, [packing.DTYPE], dense_from=0)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
        quantized = packing.unpack(weight, self._layout(outputs, x.shape[1]))
        return product.linear(x, quantized, bias, self.activation_scheme)

    def described(self, inputs: Any) -> dict[str, Any]:
        format = parse_format(self.format)
        described = {
            "codes": format.code_type.name,
            "group": format.group_width(inputs),
            "span": format.code_type.activation_span(format),
            "scale_type": format.scale_dtype,
            "rotated": format.rotated,
            "ordered": format.ordered,
            "conditioned": format.conditioned,
            "nested": format.nested,
        }
        wide_peak = int8.WIDE_PEAK[self.activation_scheme]
        return {"inputs": inputs, "format": described, "wide_peak": wide_peak}

    def _layout(self, outputs: Any, inputs: Any) -> Layout:
        return Layout(parse_format(self.format), outputs, inputs)


def check_activation(name: str) -> None:
    require(name in ("none", *ACTIVATIONS), f"there is no activation {name!r}")


def activate(x: Tensor, name: str) -> Tensor:
    return x if name == "none" else ACTIVATIONS[name](x)


@dataclass(frozen=True)
class Product:
    weight: Table
    bias: Table | None = None


@dataclass(frozen=True)
class Branch:
    """`output = activation(batch_norm(product)) * gate + residual`, then ReLU if `rectified`."""

    product: Product
    output: Result
    activation: str = "none"
    gate: Product | None = None
    residual: View | None = None
    batch_norm: BatchNorm | None = None
    rectified: bool = False

    def check(self, rows: Size) -> None:
        """All but the weights."""
        expect("a result", self.output, [rows, None])
        expect("the residual", self.residual, self.output.shape)
        check_activation(self.activation)
        for factor in filter(None, (self.product, self.gate)):
            expect("the bias", factor.bias, self.output.shape[1:])
        if self.batch_norm is not None:
            self.batch_norm.check(self.output.shape[1])

    def finish(self: Filled, y: Tensor, gate: Tensor | None = None) -> None:
        """Writes the result, given the products."""
        y = activate(y if self.batch_norm is None else self.batch_norm.apply(y), self.activation)
        y = y if gate is None else y * gate
        y = y if self.residual is None else y + self.residual
        self.output.copy_(y.relu() if self.rectified else y)

    def native_fields(self) -> dict[str, Any]:
        return {"outputs": self.output.shape[1]}


@dataclass(frozen=True)
class Linear(Step):
    """Quantized layers that share an input, which is normalized and rounded once for all."""

    input: View
    rounding: Rounding
    branches: tuple[Branch, ...]
    norm: Normalization | None = None
    normed: Result | None = None
    wanted: Wanted = None

    def check(self) -> None:
        expect("the input", self.input, [None, None])
        rows, inputs = self.input.shape
        require(self.branches, "a linear step needs a layer")
        require(self.norm or not self.normed, "only a norm gives a normalized input")
        if self.norm is not None:
            self.norm.check(inputs)
        expect("the normalized input", self.normed, self.input.shape)
        expect("the wanted rows", self.wanted, [rows], [torch.bool])
        for branch in self.branches:
            branch.check(rows)
            for factor in filter(None, (branch.product, branch.gate)):
                self.rounding.check(factor.weight, branch.output.shape[1], inputs)

    def compute(self: Filled) -> None:
        x = self.input if self.norm is None else self.norm.apply(self.input)
        if self.normed is not None:
            self.normed.copy_(x)
        for branch in self.branches:
            products = (
                self.rounding.multiply(x, factor.weight, factor.bias, branch.output.shape[1])
                for factor in filter(None, (branch.product, branch.gate))
            )
            branch.finish(*products)

    def native_fields(self) -> dict[str, Any]:
        return self.rounding.described(self.input.shape[1]) | {"patches": None}

    def multiplications(self) -> Size:
        outputs = sum(b.output.shape[1] * (1 if b.gate is None else 2) for b in self.branches)
        return self.input.shape[0] * self.input.shape[1] * outputs


@dataclass(frozen=True)
class Experts(Step):
    """An MoE's grouped product: expert i takes the rows up to `ends[i]`.

    Rows past the last end belong to another rank's experts, and give zero.
    """

    by_rows: ClassVar[bool] = False

    input: View
    rounding: Rounding
    weights: Table
    ends: Table
    output: Result

    def check(self) -> None:
        expect("the input", self.input, [None, None])
        expect("the experts' ends", self.ends, [None], [torch.int32])
        expect("the result", self.output, [self.input.shape[0], None])
        sizes = self.output.shape[1], self.input.shape[1], self.ends.shape[0]
        self.rounding.check(self.weights, *sizes)

    def compute(self: Filled) -> None:
        bounds = [0, *self.ends.tolist()]
        if bounds != sorted(bounds) or bounds[-1] > len(self.input):
            raise ValueError(f"the experts' ends must rise to at most {len(self.input)}")
        self.output.zero_()
        for weight, (first, end) in zip(self.weights, itertools.pairwise(bounds), strict=True):
            x, y = self.input[first:end], self.output[first:end]
            if first < end:
                y.copy_(self.rounding.multiply(x, weight, None, y.shape[1]))

    def native_fields(self) -> dict[str, Any]:
        return self.rounding.described(self.input.shape[1])

    def multiplications(self) -> Size:
        return self.input.shape[0] * self.input.shape[1] * self.output.shape[1]


@dataclass(frozen=True)
class FloatLinear(Step):
    """A layer too thin to round: a router, a classifier or a LoRA matrix."""

    input: View
    product: Product
    output: Result

    def check(self) -> None:
        expect("the input", self.input, [None, None])
        expect("the weight", self.product.weight, [None, self.input.shape[1]])
        expect("the bias", self.product.bias, self.product.weight.shape[:1])
        expect("the result", self.output, [self.input.shape[0], self.product.weight.shape[0]])

    def compute(self: Filled) -> None:
        y = F.linear(self.input.float(), self.product.weight.float())
        self.output.copy_(y if self.product.bias is None else y + self.product.bias)

    def multiplications(self) -> Size:
        return self.input.shape[0] * self.input.shape[1] * self.output.shape[1]
