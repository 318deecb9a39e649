"""Which rows of its inputs a step needs for some rows of its results.

Whatever no rule here explains needs every row.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ...program.records import results, views
from ...program.sizes import Size, divide, product
from ...program.steps.attention import Attention, DenseKeys, Rotary
from ...program.steps.elementwise import Elementwise
from ...program.steps.indexing import Gather
from ...program.steps.linear import FloatLinear, Linear
from ...program.steps.norm import Norm
from ...program.steps.reductions import Reduce
from ...program.steps.step import Step
from ...program.values import Value, View
from .demand import HIDING, Demand, Masked, Picked, Span, Visible, union
from .grid import Grid, distinct_rows, tokens_first, varies_along


class Others(IntEnum):
    """What a step does with the rows that it does not need."""

    SKIPS = 0
    READS = 1
    """So they must be written, since stale memory can hold slow numbers."""
    WEIGHS_BY_ZERO = 2
    """So they must be finite."""


class Read(NamedTuple):
    demand: Demand | None
    others: Others = Others.SKIPS


def can_skip(step: Step, grid: Grid) -> bool:
    """Whether the step has a `wanted` field that marks these rows."""
    if isinstance(step, Attention):
        return Grid.of_heads(step.output) == grid
    return isinstance(step, Linear | Norm) and step.input.shape[0] == grid.rows


def _in_token_order(step: Step, view: View, grid: Grid) -> View | None:
    """One of the step's views, if each token's share of the results needs only its share of it."""
    if isinstance(step, Attention | Rotary):
        query = step.query if isinstance(step, Attention) else step.input
        is_own = view is step.output or view is query.tensor
        return tokens_first(view) if is_own and Grid.of_heads(view) == grid else None
    if isinstance(step, Linear | FloatLinear | Norm | Reduce):
        return None if divide(view.shape[0], grid.rows) is None else view
    return view if isinstance(step, Elementwise) else None


def _is_few(count: Size, total: Size) -> bool:
    if isinstance(count, int) and isinstance(total, int):
        return 2 * count <= total
    return not isinstance(total - count, int) and divide(count, total) is None


class Reads:
    def __init__(self, values: Sequence[Value], prologue: Sequence[Step], rest: Sequence[Step]):
        self._values = values
        self._late = {view.value for view in results(tuple(rest))}
        self._writers: dict[int, list[Step]] = defaultdict(list)
        for step in prologue:
            for view in results(step):
                self._writers[view.value].append(step)

    def follows_rows(self, step: Step, view: View, grid: Grid) -> bool:
        """Whether the step takes each token from, or puts it in, that token's row."""
        ordered = _in_token_order(step, view, grid)
        return ordered is not None and grid.follows_rows(ordered, self._values[view.value])

    def of(
        self, step: Step, wanted: Demand | None, grid: Grid | None
    ) -> Iterator[tuple[int, Read]]:
        """For each value that a layer computes. `grid` is the likeliest way to cut them."""
        if isinstance(step, Attention) and isinstance(keys := step.keys, DenseKeys):
            for view in (keys.key.tensor, keys.value.tensor):
                yield view.value, self._keys(step, view, wanted) or Read(None)
            # One view can be both the query and a key.
            others: list[Any] = [step.query, step.masking, step.sinks]
            others += [(heads.cos, heads.sin) for heads in (keys.key, keys.value)]
        else:
            others = [step]
        for view, use in views(tuple(others)):
            if use != "result" and not self._is_early(view):
                yield view.value, self._read(step, view, use, wanted, grid) or Read(None)

    def _read(
        self, step: Step, view: View, use: str, wanted: Demand | None, grid: Grid | None
    ) -> Read | None:
        if use == "rows" and wanted and self.follows_rows(step, view, wanted.grid):
            skips = can_skip(step, wanted.grid) and not isinstance(step, Attention)
            return Read(wanted, Others.SKIPS if skips else Others.READS)
        if grid is None:
            return None
        part = self._span(view, grid) or self._picked(step, view, grid)
        return Read(Demand.of(grid, part)) if part else self._masked(step, view, grid)

    def _is_early(self, *found: View) -> bool:
        return all(view.value not in self._late for view in found)

    def _span(self, view: View, grid: Grid) -> Span | None:
        span = grid.span(view, self._values[view.value])
        return Span(*span) if span and _is_few(span[1] - span[0], grid.tokens) else None

    def _picked(self, step: Step, view: View, grid: Grid) -> Picked | None:
        if not isinstance(step, Gather) or view is not step.table:
            return None
        if (table := grid.row_strides(view, self._values[view.value])) is None:
            return None
        dims = [dim for dim in range(table.rank) if varies_along(table, dim)]
        indices = [step.indices[dim] for dim in dims if dim < len(step.indices)]
        if not indices or not self._is_early(*indices):
            return None
        # `torch.gather` repeats a token's index for each of its channels.
        varying = [d for d in range(indices[0].rank) if any(varies_along(x, d) for x in indices)]
        indices = [x.permuted(varying) for x in indices]
        indices = indices if varying else [x.with_dimension(0) for x in indices]
        table = table.permuted(dims)
        if not _is_few(product([*indices[0].shape, *table.shape[len(indices) :]]), grid.rows):
            return None
        return Picked(table.shape, table.strides, tuple(indices), step.wraps)

    def _masked(self, step: Step, view: View, grid: Grid) -> Read | None:
        """For `x * mask` and `where(mask, x, y)`, as in pooling."""
        if not (isinstance(step, Elementwise) and step.in_float):
            return None
        if step.operation == "mul":
            mask = step.operands[1 if step.operands[0] is view else 0]
            is_zero, others = False, Others.WEIGHS_BY_ZERO
        elif step.operation == "where" and step.operands.count(view) == 1:
            mask, is_zero, others = step.operands[0], view is step.operands[2], Others.READS
        else:
            return None
        if not isinstance(mask, View) or not self._is_one_per_token(mask, grid):
            return None
        shares = grid.by_token(mask)
        if not shares or not varies_along(shares, 1) or not self.follows_rows(step, view, grid):
            return None
        return Read(Demand.of(grid, Masked(shares.permuted([0, 1]), is_zero)), others)

    def _is_one_per_token(self, view: View, grid: Grid) -> bool:
        """Whether each token's share repeats one number, as a mask does that was expanded."""
        if (shares := grid.by_token(view)) is None or not self._is_early(view):
            return False
        if not any(varies_along(shares, dim) for dim in range(2, shares.rank)):
            return True
        value, writers = self._values[view.value], self._writers[view.value]
        return (
            len(writers) == 1
            and isinstance(writer := writers[0], Elementwise)
            and grid.follows_rows(view, value)
            and grid.follows_rows(writer.output, value)
            and all(self._is_one_per_token(x, grid) for x in writer.operands if isinstance(x, View))
        )

    def _keys(self, step: Attention, view: View, queries: Demand | None) -> Read | None:
        masking, grid = step.masking, Grid.of_heads(view)
        masks = [mask for mask in (masking.keep, masking.bias) if mask is not None]
        padding = next((x for x in masks if self._is_early(x) and _may_be_padding(x)), None)
        if padding is None or masking.fill > HIDING:
            return None
        if not grid.follows_rows(tokens_first(view), self._values[view.value]):
            return None
        visible = frozenset([Visible(padding)])
        if padding is masking.keep and masking.fill == -math.inf:
            return Read(Demand(grid, visible), Others.WEIGHS_BY_ZERO)
        if not self._is_early(*masks) or not _window_has_diagonal(step):
            return None
        return Read(union(Demand(grid, visible, frozenset(masks)), queries), Others.WEIGHS_BY_ZERO)


def _may_be_padding(mask: View) -> bool:
    """Padding differs between sequences, and not between queries."""
    is_alone = mask.shape[0] == 1 and not varies_along(mask, 2)
    return (is_alone or varies_along(mask, 0)) and distinct_rows(mask) is not None


def _window_has_diagonal(step: Attention) -> bool:
    window = step.masking.window
    first, last = (window.first or 0, window.last or 0) if window else (0, 0)
    return isinstance(first, int) and isinstance(last, int) and first <= 0 <= last
