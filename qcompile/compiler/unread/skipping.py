"""Walks a program from its outputs back, and tells each layer which of its rows are wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...program.program import Program
from ...program.prologue import split_prologue
from ...program.records import results
from ...program.repeats import roll
from ...program.steps.attention import Attention
from ...program.steps.indexing import Clear
from ...program.steps.linear import Linear
from ...program.steps.step import Step
from ...program.values import View
from .demand import Demand, is_sparse, union
from .grid import Grid
from .marks import MarkWriter, flat
from .reads import Others, Read, Reads, can_skip


def skip_unread_rows(program: Program) -> Program:
    """Takes and gives the same values. The marks come from the prologue, before any layer runs."""
    prologue, rest = split_prologue(program.steps)
    walk = _Walk(program, Reads(program.values, prologue, rest))
    backwards = [
        new
        for step, grid in reversed(list(zip(rest, _grids(rest), strict=True)))
        for part in walk.split(step)
        for new in reversed(walk.rewrite(part, grid))
    ]
    if not walk.has_skipped:
        return program
    steps = [*prologue, *walk.writer.steps, *reversed(backwards)]
    return Program(program.symbols, tuple(walk.writer.values), roll(steps))


def _grids(steps: Sequence[Step]) -> Iterator[Grid | None]:
    """For each step, the tokens of the latest attention."""
    grid = None
    for step in steps:
        grid = Grid.of_heads(step.output) if isinstance(step, Attention) else grid
        yield grid


class _Walk:
    def __init__(self, program: Program, reads: Reads) -> None:
        self.writer = MarkWriter()
        self.writer.values = list(program.values)
        self.has_skipped = False
        self._reads = reads
        self._later = dict.fromkeys(program.numbers("output"), Read(None))
        """For each value, all that the steps after the present one read of it."""

    def _read_of(self, view: View) -> Read:
        return self._later.get(view.value, Read(None))

    def _demand(self, step: Step, result: View) -> Demand | None:
        demand = self._read_of(result).demand
        return demand if demand and self._reads.follows_rows(step, result, demand.grid) else None

    def split(self, step: Step) -> list[Step]:
        """Parts the last layer's queries from its keys and values.

        Each part rounds the input, so a difference in padding alone would not repay that.
        """
        if not isinstance(step, Linear):
            return [step]
        few = tuple(x for x in step.branches if is_sparse(self._demand(step, x.output)))
        many = tuple(x for x in step.branches if x not in few)
        if not few or not many:
            return [step]
        normed = step.normed if step.normed and is_sparse(self._demand(step, step.normed)) else None
        return [
            replace(step, branches=few, normed=normed),
            replace(step, branches=many, normed=None if normed else step.normed),
        ]

    def rewrite(self, step: Step, grid: Grid | None) -> list[Step]:
        written = list(results(step))
        wanted = union(*(self._demand(step, view) for view in written)) if written else None
        steps = [step] if wanted is None else self._skipping(step, wanted)
        for value, read in self._reads.of(step, wanted, grid):
            later = self._later.get(value, read)
            demand = union(later.demand, read.demand)
            self._later[value] = Read(demand, max(later.others, read.others))
        return steps

    def _skipping(self, step: Step, wanted: Demand) -> list[Step]:
        """A step that cannot skip rows computes them from zeros, which may give NaN."""
        skips = can_skip(step, wanted.grid)
        harmed = Others.READS if skips else Others.WEIGHS_BY_ZERO
        cleared = [view for view in results(step) if self._read_of(view).others >= harmed]
        if skips:
            marks = self.writer.marks(wanted)
            step = replace(step, wanted=marks if isinstance(step, Attention) else flat(marks))  # type: ignore[type-var]
            self.has_skipped = True
        if not cleared:
            return [step]
        matrices = tuple(self._all_rows(view, wanted.grid) for view in cleared)
        return [step, Clear(flat(self.writer.marks(wanted)), matrices)]

    def _all_rows(self, view: View, grid: Grid) -> View:
        width = grid.width(self.writer.values[view.value])
        assert width is not None
        return View(view.value, view.dtype, (grid.rows, width), (width, 1))
