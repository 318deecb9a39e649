"""Writes the steps that turn a demand into a boolean for each row."""

from dataclasses import replace

import torch

from ...program.sizes import Size, product
from ...program.steps.elementwise import Integer, Operand, Positions, Real
from ...program.steps.indexing import Gather, Scatter
from ...program.steps.reductions import Reduce
from ...program.values import FLOATS, View
from ...program.writer import Writer, regrouped, required
from .demand import FAINT, HIDING, Demand, Masked, Part, Picked, Span, Visible
from .grid import Grid, distinct_rows, once_along, varies_along


class MarkWriter(Writer):
    """All marks are contiguous, of [sequences, tokens], and computed once."""

    def __init__(self) -> None:
        super().__init__()
        self._demands: dict[Demand, View] = {}
        self._parts: dict[tuple[Grid, Part], View] = {}

    def marks(self, demand: Demand) -> View:
        if demand not in self._demands:
            # Sorted, so that a model always gives the same program.
            marks, *others = (self._part(demand.grid, x) for x in sorted(demand.parts, key=repr))
            for other in others:
                marks = self._test("maximum", marks, other)
            for mask in sorted(demand.soft_masks, key=repr):
                marks = self._test("maximum", marks, self._has_blind_query(marks, mask))
            self._demands[demand] = marks
        return self._demands[demand]

    def _part(self, grid: Grid, part: Part) -> View:
        if (grid, part) not in self._parts:
            match part:
                case Span():
                    marks = self._span(grid, part)
                case Picked():
                    marks = self._picked(grid, part)
                case Masked():
                    marks = self._test("eq" if part.is_zero else "ne", part.mask, Integer(0))
                case Visible():
                    marks = self._visible(part.mask)
            self._parts[grid, part] = marks
        return self._parts[grid, part]

    def _test(self, operation: str, first: View, *others: Operand) -> View:
        output = self.value("scratch", torch.bool, first.shape)
        return self.elementwise(operation, [first, *others], output, first.dtype in FLOATS)

    def _filled(self, shape: tuple[Size, ...], value: int) -> View:
        output = self.value("scratch", torch.bool, shape)
        return self.elementwise("copy", [Integer(value)], output, False)

    def _positions(self, count: Size) -> View:
        self.add(Positions(0, output := self.value("scratch", torch.int64, [count])))
        return output

    def _highest(self, x: View) -> View:
        """From [rows, length, columns] to [rows, columns]."""
        self.add(Reduce("amax", x, y := self.value("scratch", x.dtype, x.narrowed(1, 0, 1).shape)))
        return y.permuted([0, 2])

    def _span(self, grid: Grid, span: Span) -> View:
        positions = self._positions(grid.tokens)
        before_first = self._test("lt", positions, Integer(span.first))
        before_end = self._test("lt", positions, Integer(span.end))
        return self._test("ne", before_first.expanded(grid), before_end)

    def _picked(self, grid: Grid, picked: Picked) -> View:
        """The same gather, from a table of the rows' numbers."""
        table = replace(self._positions(grid.rows), shape=picked.shape, strides=picked.strides)
        shape = *picked.indices[0].shape, *picked.shape[len(picked.indices) :]
        rows, count = self.value("scratch", torch.int64, shape), product(shape)
        self.add(Gather(table, picked.indices, picked.wraps, rows))
        marks, ones = self._filled(grid, 0), self._filled((1,), 1).expanded([count, 1])
        self.add(Scatter(ones, flat(rows), flat(marks).with_dimension(1)))
        return marks

    def _visible(self, mask: View) -> View:
        rows = required(distinct_rows(mask))
        best = self._highest(rows) if varies_along(rows, 1) else rows.permuted([0, 2])
        if mask.dtype is torch.bool:
            return best if best.is_dense_from(0) else self.copy(best)
        return self._test("eq", self._test("le", best, Real(HIDING)), Integer(0))

    def _has_blind_query(self, marks: View, mask: View) -> View:
        """For each sequence, as [sequences, 1]: whether a marked query is hidden from itself."""
        sequence, head, query, key = mask.strides
        own = replace(mask, shape=mask.shape[:3], strides=(sequence, head, query + key))
        limit = Integer(0) if mask.dtype is torch.bool else Real(FAINT)
        hidden = self._test("le", once_along(own, 1), limit)
        blind = self._test("minimum", hidden, marks.with_dimension(1))
        return self._highest(required(regrouped(blind, 1, 3)))


def flat(view: View) -> View:
    return required(regrouped(view))
