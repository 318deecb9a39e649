"""Kernels for the weights of `formats`, whoever picked the bits."""

import copy
from typing import Any

from torch import Tensor

from ..formats import int8, packing
from ..formats.conditioning import Conditioning
from ..formats.format import CodeType, Layout, Quantized
from ..formats.product import conditioned_product
from ..formats.rounding import quantize
from ..formats.table import parse_format
from ..passes.graph.sites import LinearSite
from ..program.steps.linear import Rounding
from .interface import Kernel, Refusal, digest, refuse_to_quantize

SCHEMES = {"dynamic": "a8", "none": "a16"}


class QuantizedKernel(Kernel):
    """Runs one type of codes. A subclass gives `lay_out` and the call, and never rounds a weight.

    Selection binds a copy to each site. Copies that are equal can share a fused step.
    """

    layout: Layout
    """Once bound, the site's format and shape."""
    stored = False
    layout_version = 3

    def __init__(self, name: str, code_type: CodeType, activation_scheme: str) -> None:
        """`name` has a `{}` where the format goes."""
        self.code_type = code_type
        self.activation_scheme = activation_scheme
        self.wide_peak = int8.WIDE_PEAK[activation_scheme]
        self.format = code_type.label.format(SCHEMES[activation_scheme])
        self.name = name.format(self.format)
        self.policy = {
            "weight_dtype": code_type.weight_dtype,
            "activation_scheme": activation_scheme,
        }
        self._identity: tuple[str, str | None] = self.name, None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizedKernel) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def refuse_format(self, site: LinearSite) -> Refusal | None:
        got = self.code_type if site.format is None else parse_format(site.format).code_type
        if got != self.code_type:
            return Refusal(f"needs {self.code_type.name} codes, got {got.name}")
        return None

    def can_implement(self, site: LinearSite) -> Refusal | None:
        if (reason := self.code_type.refuse_channels(site.in_features)) is not None:
            return Refusal(reason)
        return refuse_to_quantize(site)

    def bind(self, site: LinearSite) -> "QuantizedKernel":
        assert site.format is not None
        bound, format = copy.copy(self), parse_format(site.format)
        bound.layout = Layout(format, site.out_features, site.in_features)
        bound.stored = site.stored
        bound._identity = self.name, str(format)
        return bound

    @property
    def rounding(self) -> Rounding:
        return Rounding(str(self.layout.format), self.activation_scheme)  # type: ignore[arg-type]

    def prepare(self, weight: Tensor) -> Any:
        """A convolution's weight comes as [outputs, rows, columns, inputs]."""
        weight = weight.flatten(1) if weight.dim() == 4 else weight
        return self.adopt(weight) if self.stored else self.round_to_nearest(weight)

    def round_to_nearest(self, weight: Tensor) -> Any:
        """The constant for a float weight."""
        return self.lay_out(quantize(weight, self.layout.format))

    def adopt(self, packed: Tensor) -> Any:
        """The constant for bits that a checkpoint or a calibration picked."""
        return self.lay_out(packing.unpack(packed, self.layout))

    def lay_out(self, weight: Quantized) -> Any:
        """The constant for a weight, with its values unchanged."""
        raise NotImplementedError

    @property
    def config_hash(self) -> str:
        # Packed bytes alone do not say the shape.
        shape = self.layout[1:] if self.stored else None
        return digest([super().config_hash, self._identity, shape])


class LibraryKernel(QuantizedKernel):
    """Its product knows only codes, so torch applies a weight's conditioning around it."""

    code_parts: int
    """How many members the tuple of `lay_out_codes` has."""
    prepares_on_host = False
    """For a device that would compile a program for each shape of weight."""

    def prepare(self, weight: Tensor) -> Any:
        if not self.prepares_on_host:
            return super().prepare(weight)
        return tuple(part.to(weight.device) for part in super().prepare(weight.cpu()))

    def lay_out_codes(self, weight: Quantized) -> tuple[Any, ...]:
        raise NotImplementedError

    def multiply_codes(self, rows: Tensor, *parts: Any) -> Tensor:
        """Takes a matrix of one row per token."""
        raise NotImplementedError

    def lay_out(self, weight: Quantized) -> tuple[Any, ...]:
        return *self.lay_out_codes(weight), *(weight.conditioning or ())

    def __call__(self, x: Tensor, constant: tuple[Any, ...], bias: Tensor | None) -> Tensor:
        parts, rest = constant[: self.code_parts], constant[self.code_parts :]
        y = conditioned_product(
            x.reshape(-1, x.shape[-1]),
            Conditioning(*rest) if rest else None,
            lambda rows: self.multiply_codes(rows, *parts),
        )
        return (y if bias is None else y + bias).reshape(*x.shape[:-1], y.shape[-1])


class WeightOnlyKernel(QuantizedKernel):
    """Never rounds its input, which is at least as accurate as either scheme asks."""

    def __init__(self, name: str, code_type: CodeType) -> None:
        QuantizedKernel.__init__(self, name, code_type, "none")
        self.policy = {"weight_dtype": code_type.weight_dtype}


class PackedKernel(QuantizedKernel):
    """Its constant is the bytes of `formats.packing`, so it reads a stored weight in place."""

    converts_rows = False
    """Whether it has `read_rows`."""

    def read_rows(self, packed: Tensor, rows: Tensor) -> Tensor:
        """Optional: some output channels, in float32."""
        raise NotImplementedError

    def bind(self, site: LinearSite) -> QuantizedKernel:
        bound = super().bind(site)
        bound.folds = not site.stored
        return bound

    def round_to_nearest(self, weight: Tensor) -> Tensor:
        return packing.quantize_and_pack(weight, self.layout.format)

    def adopt(self, packed: Tensor) -> Tensor:
        return packed

    def lay_out(self, weight: Quantized) -> Tensor:
        return packing.pack(weight)
