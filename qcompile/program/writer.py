"""Writes steps for operands of any layout, and makes a program of them.

The records of `passes.graph.sites` come with views in the place of their tensors.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..passes.graph import sites
from .program import Program
from .records import rebuild, views
from .repeats import roll
from .sizes import Size, evaluate, terms_of
from .steps.attention import Append, Attention, DenseKeys, Heads, Masking, Pages, Rotary, Window
from .steps.convolution import ChannelNorm, Convolution, FloatConvolution
from .steps.elementwise import Elementwise, Operand
from .steps.linear import Branch, Experts, FloatLinear, Linear, Product, Rounding
from .steps.norm import Norm, Normalization
from .steps.step import Step
from .values import FLOATS, ProgramError, Role, Value, View, dense_strides

_FUSED = (Linear, Attention, Norm, Rotary, Convolution, FloatConvolution, ChannelNorm)
"""These stand for several operators, and so do not round each result to 16 bits as torch would."""


class Writer:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.steps: list[Step] = []

    def value(
        self, role: Role, dtype: torch.dtype, shape: Sequence[Size],
        strides: Sequence[Size] | None = None, path: str = "",
    ) -> View:  # fmt: skip
        """A view of the whole of a new value."""
        strides = dense_strides(shape) if strides is None else tuple(strides)
        self.values.append(Value(role, dtype, tuple(shape), strides, path))
        return View(len(self.values) - 1, dtype, tuple(shape), strides)

    def add(self, step: Step) -> None:
        step.check()
        self.steps.append(step)

    def elementwise(
        self, operation: str, operands: Sequence[Operand], output: View, in_float: bool
    ) -> View:
        """Broadcasts the operands, and gives the step as few and as long rows as it can."""
        tensors = [output, *(x.expanded(output.shape) for x in operands if isinstance(x, View))]
        order = sorted(range(output.rank), key=lambda dim: -_magnitude(output.strides[dim]))
        order = [dim for dim in order if output.shape[dim] != 1]
        tensors = [
            x.permuted(order) if order else x.permuted([]).with_dimension(0) for x in tensors
        ]
        for dim in reversed(range(len(order) - 1)):
            joined = [merged for x in tensors if (merged := x.merged(dim, dim + 2))]
            tensors = joined if len(joined) == len(tensors) else tensors
        result, rest = tensors[0], iter(tensors[1:])
        operands = tuple(next(rest) if isinstance(x, View) else x for x in operands)
        self.add(Elementwise(operation, in_float, operands, result))
        return output

    def copy(self, source: View, output: View | None = None) -> View:
        output = output or self.value("scratch", source.dtype, source.shape)
        return self.elementwise("copy", [source], output, source.dtype in FLOATS)

    def with_dense_rows(self, view: Any) -> Any:
        """The view, or a copy whose last stride is 1. What it repeats is copied once."""
        if view is None or view.is_dense_from(-1):
            return view
        single = [
            1 if stride == 0 else size
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]
        return self.copy(replace(view, shape=(*single[:-1], view.shape[-1]))).expanded(view.shape)

    def grouped(self, view: View, *ends: int) -> View:
        """With one dimension for each run of dimensions, from a copy if the strides demand it."""
        return regrouped(view, *ends) or required(regrouped(self.copy(view), *ends))

    def matrix(self, view: Any) -> Any:
        return view and self.with_dense_rows(self.grouped(view, view.rank - 1))

    def _normalization(self, norm: sites.Norm) -> Normalization:
        vectors = map(self.with_dense_rows, (norm.weight, norm.bias))
        return Normalization(norm.centered, norm.epsilon, norm.weight_offset, *vectors)

    def norm(self, x: View, norm: sites.Norm, residual: View | None, output: View) -> None:
        """A norm over each head of a fused projection has two strides, and so needs groups."""
        last = x.rank - 1
        ends = (last, last) if regrouped(x, last) else (max(last - 1, 0), last)
        x, residual = (self.with_dense_rows(y and self.grouped(y, *ends)) for y in (x, residual))
        self.add(Norm(x, self._normalization(norm), residual, required(regrouped(output, *ends))))

    def _product(self, product: sites.Product) -> Product:
        weight = product.weight
        if weight.dtype in FLOATS:
            weight = self.with_dense_rows(weight)
        elif not weight.is_dense_from(0):
            raise ProgramError(f"a packed weight must be contiguous, got strides {weight.strides}")
        return Product(weight, self.with_dense_rows(product.bias))

    def linear(
        self, rounding: Rounding, x: View, norm: sites.Norm | None,
        branches: Sequence[sites.Branch], results: Mapping[int, View],
    ) -> None:  # fmt: skip
        """`results` has those of the branches that are wanted, and after them the norm's."""
        outputs = {i: required(regrouped(y, y.rank - 1)) for i, y in results.items()}
        wanted = tuple(
            Branch(
                self._product(branch.product), outputs[i], branch.activation or "none",
                branch.gate and self._product(branch.gate), self.matrix(branch.residual),
            )
            for i, branch in enumerate(branches)
            if i in outputs
        )  # fmt: skip
        normalization = norm and self._normalization(norm)
        self.add(
            Linear(self.matrix(x), rounding, wanted, normalization, outputs.get(len(branches)))
        )

    def float_linear(self, x: View, product: sites.Product, output: View) -> None:
        result = required(regrouped(output, output.rank - 1))
        self.add(FloatLinear(self.matrix(x), self._product(product), result))

    def experts(self, rounding: Rounding, x: View, weights: View, ends: View, output: View) -> None:
        if ends.dtype is torch.int64:
            ends = self.copy(ends, self.value("scratch", torch.int32, ends.shape))
        self.add(Experts(self.matrix(x), rounding, weights, self.with_dense_rows(ends), output))

    def _heads(self, heads: sites.Heads) -> Heads:
        tensor = self.with_dense_rows(heads.tensor)
        cos, sin = (
            table and self.with_dense_rows(table.expanded([*tensor.shape[:3], table.shape[-1]]))
            for table in (heads.cos, heads.sin)
        )
        return Heads(tensor, cos, sin, heads.interleaved)

    def _pages(
        self, pages: View, scales: View | None, table: View, lengths: View, layer: int
    ) -> Pages:
        table, lengths = (x if x.is_dense_from(0) else self.copy(x) for x in (table, lengths))
        return Pages(pages, scales, table, lengths, layer)

    def rotary(self, heads: sites.Heads, output: View) -> None:
        """`output` is [sequences, tokens, heads, size], as for attention."""
        self.add(Rotary(self._heads(heads), output.permuted([0, 2, 1, 3])))

    def attention(
        self, quantized: bool, query: sites.Heads, keys: Any, scores: sites.Scores, output: View
    ) -> None:
        source: DenseKeys | Pages
        if isinstance(keys, sites.Pages):
            source, length = self._pages(*keys[:5]), keys.length
        else:
            source, length = DenseKeys(*map(self._heads, keys)), keys[0].tensor.shape[2]
        shape = *query.tensor.shape[:3], length
        bias, keep = (
            self.with_dense_rows(x and x.expanded(shape)) for x in (scores.bias, scores.keep)
        )
        causal: Any = ("from_end" if scores.from_end else "from_start") if scores.causal else "no"
        window = scores.window and Window(*scores.window)
        masking = Masking(bias, keep, window, scores.fill, causal, scores.nan_if_empty)
        self.add(
            Attention(
                self._heads(query), source, length, masking, scores.scale, scores.soft_cap,
                self.with_dense_rows(scores.sinks), quantized, output.permuted([0, 2, 1, 3]),
            )
        )  # fmt: skip

    def append(self, *arguments: Any) -> None:
        """Takes the arguments of `torch.ops.qcompile.cache_append`."""
        *cache, key, value = arguments
        keys, values = (self._heads(sites.Heads(x)) for x in (key, value))
        self.add(Append(keys, values, self._pages(*cache)))

    def program(
        self, steps: Sequence[Step], outputs: Sequence[int], symbols: int
    ) -> tuple[Program, list[int]]:
        """The program of some of the steps, and this writer's number for each of its values."""
        needed, kept = set(outputs), list[Step]()
        written: dict[int, Step] = {}
        for step in reversed(steps):
            found = list(views(step))
            results = [view.value for view, use in found if use == "result"]
            if not results or needed.intersection(results):
                needed.update(view.value for view, _ in found)
                written.update(dict.fromkeys(results, step))
                kept.insert(0, step)

        def described(number: int) -> Value:
            value = self.values[number]
            if number not in written:
                return replace(value, role="input") if value.role == "scratch" else value
            if number in outputs:
                return replace(value, role="output")
            is_fused = isinstance(written[number], _FUSED)
            return replace(value, role="scratch", dtype=torch.float32) if is_fused else value

        numbers = [*outputs, *sorted(needed.difference(outputs))]
        values, places = tuple(map(described, numbers)), {n: i for i, n in enumerate(numbers)}
        body = roll(rebuild(tuple(kept), _renumbering(places, values)))
        return Program(symbols, values, body), numbers


def _renumbering(places: Mapping[int, int], values: Sequence[Value]) -> Callable[[Any], Any]:
    def change(record: Any) -> Any:
        if not isinstance(record, View):
            return record
        place = places[record.value]
        return View(place, values[place].dtype, record.shape, record.strides, record.offset)

    return change


def regrouped(view: View, *ends: int) -> View | None:
    """Merges the dimensions up to each of `ends`, and those after the last."""
    merged: View | None = view
    bounds = [0, *ends, view.rank]
    for first, end in reversed(list(itertools.pairwise(bounds))):
        merged = merged and merged.merged(first, end)
    return merged


def required(view: View | None) -> View:
    if view is None:
        raise ProgramError("a result's strides do not suit its step")
    return view


def _magnitude(size: Size) -> int:
    """Orders strides, each of which divides the next."""
    return evaluate(size, [1000] * (1 + max([0, *(s for t in terms_of(size) for s in t[1:])])))
