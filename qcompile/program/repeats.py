"""One block of steps that runs over many layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .records import rebuild
from .steps.attention import Pages
from .steps.step import Step
from .values import View


@dataclass(frozen=True)
class Repeat:
    """In `body`, the number -1 - i, of a value or of a cache's layer, is entry i of each pass."""

    body: tuple[Step, ...]
    passes: tuple[tuple[int, ...], ...]

    def steps(self) -> list[Step]:
        return [step for entries in self.passes for step in _pass(self.body, entries)]


def _pass(body: tuple[Step, ...], entries: Sequence[int]) -> tuple[Step, ...]:
    return _renumbered(body, lambda number: number if number >= 0 else entries[-1 - number])


def _renumbered(steps: tuple[Step, ...], new: Callable[[int], int]) -> tuple[Step, ...]:
    def change(record: Any) -> Any:
        if isinstance(record, View):
            return View(
                new(record.value), record.dtype, record.shape, record.strides, record.offset
            )
        return replace(record, layer=new(record.layer)) if isinstance(record, Pages) else record

    return rebuild(steps, change)


def roll(steps: Sequence[Step]) -> tuple[Step | Repeat, ...]:
    """Makes a repeat of each run of blocks that differ only in their numbers."""
    patterns: dict[object, int] = {}
    kinds, numbers = [], [list[int]() for _ in steps]
    for step, found in zip(steps, numbers, strict=True):
        pattern = _renumbered((step,), lambda number, found=found: found.append(number) or 0)  # type: ignore[misc]
        kinds.append(patterns.setdefault(pattern, len(patterns)))

    def rolled(first: int, end: int) -> list[Step | Repeat]:
        start, period, count = _longest_run(kinds, first, end)
        if count < 2:
            return list(steps[first:end])
        starts = range(start, start + count * period, period)
        passes = [[n for found in numbers[i : i + period] for n in found] for i in starts]
        repeat = _repeat(tuple(steps[start : start + period]), passes)
        return [*rolled(first, start), repeat, *rolled(starts.stop, end)]

    return tuple(rolled(0, len(steps)))


def _repeat(block: tuple[Step, ...], passes: list[list[int]]) -> Repeat:
    entries: dict[tuple[int, ...], int] = {}
    marks = iter([
        column[0] if len(set(column)) == 1 else -1 - entries.setdefault(column, len(entries))
        for column in zip(*passes, strict=True)
    ])  # fmt: skip
    table = tuple(tuple(column[i] for column in entries) for i in range(len(passes)))
    return Repeat(_renumbered(block, lambda _: next(marks)), table)


# Six layers of forty steps, as where every sixth layer has another mask.
_LONGEST_BLOCK = 256


def _longest_run(kinds: list[int], first: int, end: int) -> tuple[int, int, int]:
    """The start, period and count of the repetition that saves the most steps."""
    best = first, 1, 1
    for period in range(1, min((end - first) // 2, _LONGEST_BLOCK) + 1):
        start = first
        for i in range(first, end - period + 1):
            if i == end - period or kinds[i] != kinds[i + period]:
                count = (i - start) // period + 1
                if (count - 1) * period > (best[2] - 1) * best[1]:
                    best = start, period, count
                start = i + 1
    return best
