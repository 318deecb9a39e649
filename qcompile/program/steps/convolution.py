"""Steps on images of [sequences, height, width, channels]. A signal is an image of one row.

A result is a matrix, with a row for each position.
"""

from dataclasses import astuple, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ...passes.graph import patches, sites
from ..sizes import Size, product
from ..values import Result, View, expect, require
from .linear import Branch, Rounding, activate, check_activation
from .norm import BatchNorm
from .step import Filled, Step

_FARTHEST = 2**20
"""Of any number in `Taps`, so that no position overflows."""


@dataclass(frozen=True)
class Taps:
    """Along one dimension. The result's size says how much padding comes after the input."""

    count: int
    stride: int
    dilation: int
    before: int


@dataclass(frozen=True)
class Patches:
    """What each position of a result of `height` by `width` reads."""

    rows: Taps
    columns: Taps
    height: Size
    width: Size

    @property
    def taps(self) -> int:
        return self.rows.count * self.columns.count

    def count(self, images: View) -> Size:
        return images.shape[0] * self.height * self.width

    def check(self, images: View) -> None:
        expect("the input", images, [None] * 4)
        for taps in (self.rows, self.columns):
            *positive, before = numbers = astuple(taps)
            fits = min(positive) > 0 and before >= 0 and max(numbers) <= _FARTHEST
            require(fits, f"{taps} are out of range")

    def bounds(self) -> dict[Size, str]:
        return dict.fromkeys((self.height, self.width), "a size is negative")

    def on(self: Filled, images: Tensor) -> list[sites.Taps]:
        """With the padding after the input."""
        found = []
        sizes = zip(images.shape[1:3], (self.height, self.width), strict=True)
        for own, (size, results) in zip((self.rows, self.columns), sizes, strict=True):
            taps = sites.Taps(*astuple(own))
            after = (results - 1) * taps.stride + taps.span - taps.before - size
            found.append(taps._replace(after=max(after, 0)))
        return found


@dataclass(frozen=True)
class Convolution(Step):
    """A quantized linear layer whose tokens are patches. Each has its taps' channels in turn."""

    input: View
    patches: Patches
    rounding: Rounding
    branch: Branch

    def _inputs(self) -> Size:
        return self.patches.taps * self.input.shape[3]

    def check(self) -> None:
        _check_layer(self)
        self.rounding.check(self.branch.product.weight, self.branch.output.shape[1], self._inputs())

    def bounds(self) -> dict[Size, str]:
        return self.patches.bounds()

    def compute(self: Filled) -> None:
        rows = patches.patches(self.input, self.patches.on(self.input)).reshape(-1, self._inputs())
        weights, outputs = self.branch.product, self.branch.output.shape[1]
        self.branch.finish(self.rounding.multiply(rows, weights.weight, weights.bias, outputs))

    def native_fields(self) -> dict[str, Any]:
        linear: dict[str, Any] = {"kind": "Linear", "branches": (self.branch,)}
        linear |= dict.fromkeys(("norm", "normed", "wanted"))
        return linear | self.rounding.described(self._inputs())

    def multiplications(self) -> Size:
        return product(self.branch.output.shape) * self._inputs()


@dataclass(frozen=True)
class FloatConvolution(Step):
    """The weight is torch's, with all but its first dimension merged."""

    input: View
    patches: Patches
    groups: int
    branch: Branch

    def check(self) -> None:
        _check_layer(self)
        inputs, outputs = self.input.shape[3], self.branch.output.shape[1]
        depth = _group_width(inputs, self.groups) * self.patches.taps
        _group_width(outputs, self.groups)
        expect("the weight", self.branch.product.weight, [outputs, depth])

    def bounds(self) -> dict[Size, str]:
        return self.patches.bounds()

    def compute(self: Filled) -> None:
        taps, weights = self.patches.on(self.input), self.branch.product
        weight = weights.weight.unflatten(1, (-1, *(along.count for along in taps)))
        in_float = sites.Product(weight, weights.bias, torch.float32)
        self.branch.finish(patches.convolve(self.input, in_float, taps, self.groups).flatten(0, 2))

    def multiplications(self) -> Size:
        return product(self.branch.output.shape) * self.branch.product.weight.shape[1]


def _check_layer(step: Convolution | FloatConvolution) -> None:
    step.patches.check(step.input)
    step.branch.check(step.patches.count(step.input))
    require(step.branch.gate is None, "a convolution has no gate")


def _group_width(channels: Size, groups: int) -> int:
    divides = isinstance(channels, int) and groups > 0 and channels % groups == 0
    require(divides, f"{channels} channels make no {groups} groups")
    return channels // groups  # type: ignore[operator]


@dataclass(frozen=True)
class Pooling(Step):
    """`mean` counts only the taps that fall on the input."""

    pool: Literal["max", "mean", "mean_with_padding"]
    input: View
    patches: Patches
    output: Result

    def check(self) -> None:
        self.patches.check(self.input)
        expect("the result", self.output, [self.patches.count(self.input), self.input.shape[3]])

    def bounds(self) -> dict[Size, str]:
        return self.patches.bounds()

    def compute(self: Filled) -> None:
        pooled = patches.pool(self.input.float(), self.patches.on(self.input), self.pool)
        self.output.copy_(pooled.flatten(0, 2))


@dataclass(frozen=True)
class ChannelNorm(Step):
    """Of [sequences, pixels, channels]. With `groups`, each sequence has statistics of its own."""

    input: View
    norm: BatchNorm
    groups: int
    activation: str
    output: Result

    def check(self) -> None:
        expect("the input", self.input, [None] * 3)
        expect("the result", self.output, self.input.shape)
        self.norm.check(self.input.shape[2])
        check_activation(self.activation)
        _group_width(self.input.shape[2], self.groups or 1)

    def compute(self: Filled) -> None:
        self.output.copy_(activate(self.norm.apply(self.input, self.groups), self.activation))
