"""Sets of rows, described by what a call has before its first layer runs."""

from dataclasses import dataclass

from ...program.sizes import Size
from ...program.values import View
from .grid import Grid

HIDING = -1e8
"""A key whose score is lowered this far has no weight beside one that is lowered by `FAINT`."""
FAINT = -1e4


@dataclass(frozen=True)
class Span:
    """The same tokens of each sequence, as in `x[:, 0]` or `x[:, -1:]`."""

    first: Size
    end: Size


@dataclass(frozen=True)
class Picked:
    """The rows that a gather takes from a table with this shape, whose strides count rows."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    indices: tuple[View, ...]
    wraps: bool


@dataclass(frozen=True)
class Masked:
    """The rows at which a mask of [sequences, tokens] is zero, or those at which it is not."""

    mask: View
    is_zero: bool


@dataclass(frozen=True)
class Visible:
    """The keys that an attention's mask, boolean or additive, shows to some query."""

    mask: View


Part = Span | Picked | Masked | Visible


@dataclass(frozen=True)
class Demand:
    """The rows of a value that can reach an output. Where a demand is None, all can."""

    grid: Grid
    parts: frozenset[Part]
    soft_masks: frozenset[View] = frozenset()
    """Attention masks that lower scores by a finite amount, so that a query which sees no key
    weighs the hidden ones. If one of them hides a row of `parts` from itself, that row may be such
    a query, and its whole sequence is in demand."""

    @classmethod
    def of(cls, grid: Grid, part: Part) -> "Demand":
        return cls(grid, frozenset([part]))


def is_sparse(demand: Demand | None) -> bool:
    """Whether it leaves out most rows, as opposed to whatever padding a call may have."""
    return demand is not None and all(isinstance(part, Span | Picked) for part in demand.parts)


def union(first: Demand | None, *others: Demand | None) -> Demand | None:
    for other in others:
        if first is None or other is None or first.grid != other.grid:
            return None
        first = Demand(first.grid, first.parts | other.parts, first.soft_masks | other.soft_masks)
    return first
