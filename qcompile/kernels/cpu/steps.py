"""Writes the steps of csrc/runtime/steps.h."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...formats.product import activation_span
from ...passes.graph.sites import Branch, Heads, Norm, Pages, Product, Scores, Value
from ..quantized import QuantizedKernel
from .native import element_type, module
from .program import Operands


class StepWriter:
    """A subclass says what its values are. Unless it says otherwise, each is a caller's tensor."""

    def __init__(self, output_dtypes: Sequence[torch.dtype]) -> None:
        self.native = module()
        self.operands = Operands(output_dtypes)

    def dtype(self, value: Value) -> torch.dtype:
        raise NotImplementedError

    def shape(self, value: Value) -> tuple[Any, ...]:
        raise NotImplementedError

    def outside(self, value: Value, width: int | None) -> Any:
        place = self.operands.contiguous(value)
        return self.native.Rows(place, False, element_type(self.dtype(value)), width)

    def rows(self, value: Value) -> Any:
        return self.outside(value, self.shape(value)[-1])

    def vector(self, value: Value) -> Any:
        return self.outside(value, self.shape(value)[-1])

    def packed(self, value: Value) -> int:
        return self.operands.constant(value)

    def strided(self, value: Value) -> Any:
        return None if value is None else self.operands.heads(value, self.dtype(value))

    def head_source(self, value: Value) -> Any:
        return self.strided(value)

    def heads(self, heads: Heads) -> Any:
        tensor, cos, sin = heads
        rotary = None
        if cos is not None:
            rotary = self.native.Rotary(self.strided(cos), self.strided(sin), self.shape(cos)[-1])
        _, count, _, size = self.shape(tensor)
        return self.native.Heads(self.head_source(tensor), count, size, rotary)

    def norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        vectors = (None if x is None else self.vector(x) for x in (norm.weight, norm.bias))
        return self.native.Norm(norm.centered, norm.epsilon, norm.weight_offset, *vectors)

    def linear(
        self,
        kernel: QuantizedKernel,
        x: Value,
        norm: Norm | None,
        branches: Sequence[Branch],
        results: Mapping[int, Any],
    ) -> Any:
        """`results` has the rows of each branch that is wanted, and after them the norm's."""
        rows = self.rows(x)
        written = [
            self.native.Branch(
                self._product(branch.product),
                self.native.Activation[branch.activation or "none"],
                None if branch.gate is None else self._product(branch.gate),
                None if branch.residual is None else self.rows(branch.residual),
                results[index],
            )
            for index, branch in enumerate(branches)
            if index in results
        ]
        format, _, in_features = kernel.layout
        described = self.native.Format(
            self.native.Codes[format.codes], format.group_width(in_features),
            activation_span(format), element_type(format.scale_dtype),
            format.rotated, format.ordered, format.conditioned,
        )  # fmt: skip
        normed = results.get(len(branches))
        return self.native.LinearStep(
            rows, self.norm(norm), normed, written, described, kernel.wide_peak
        )

    def attention(
        self, format: str, query: Heads, keys: Any, length: Value, scores: Scores, result: Any
    ) -> Any:
        if isinstance(keys, Pages):
            source = self._pages(*keys[:5])
        else:
            source = self.native.DenseKeys(*map(self.heads, keys))
        causal = ("from_end" if scores.from_end else "from_start") if scores.causal else "no"
        masking = self.native.Masking(
            self.strided(scores.bias), self.strided(scores.keep), scores.fill,
            self.native.Causal[causal], scores.nan_if_empty,
        )  # fmt: skip
        return self.native.AttentionStep(
            self.heads(query), source, self.operands.integer(length), masking,
            scores.scale, scores.soft_cap, format == "int8", result,
        )  # fmt: skip

    def append(self, *arguments: Any) -> Any:
        """Takes the arguments of `torch.ops.qcompile.cache_append`."""
        *cache, key, value = arguments
        heads = self.heads(Heads(key)), self.heads(Heads(value))
        return self.native.AppendStep(*heads, self._pages(*cache))

    def _product(self, product: Product) -> Any:
        bias = None if product.bias is None else self.vector(product.bias)
        return self.native.Product(self.packed(product.weight), bias)

    def _pages(self, pages: Value, scales: Value, table: Value, lengths: Value, layer: int) -> Any:
        _, layers, _, *geometry = self.shape(pages)
        places = self.operands.cache(pages, scales, table, lengths)
        return self.native.Pages(*places, element_type(self.dtype(pages)), layer, layers, *geometry)
