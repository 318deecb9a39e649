"""Gives each value its memory, and writes a program as the structs of csrc/runtime/schedule.h."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...program.program import Program
from ...program.records import to_plain, views
from ...program.sizes import Polynomial, Size, divide, product, symbol
from ...program.steps.step import Step
from ...program.values import Role, View
from .phases import Phase, advance, count_sequences, split

_GIVEN: tuple[Role, ...] = "output", "input", "weight", "constant"
"""The roles whose addresses a call brings, in this order."""


class Schedule(NamedTuple):
    native: dict[str, Any]
    steps: list[Step]
    """In the order in which they run."""


class _Slots:
    """Scratch memory. A value takes the slot of an earlier one of its size that is done with."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self.taken: dict[int, int] = {}
        self._free: dict[Size, list[int]] = defaultdict(list)

    def take(self, value: int, size: Size) -> None:
        if not self._free[size]:
            self._free[size].append(len(self.sizes))
            self.sizes.append(size)
        self.taken[value] = self._free[size].pop()

    def release(self, value: int) -> None:
        self._free[self.sizes[self.taken[value]]].append(self.taken[value])


class _Scheduler:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.sequences = count_sequences(program.steps)
        self.phases = split(program, self.sequences)
        self.block_size = symbol(program.symbols)
        self.team, self.block = _Slots(), _Slots()
        self.polynomials: dict[tuple[Any, ...], int] = {(): 0}
        self.layouts: dict[tuple[Any, ...], int] = {}
        self._allocate()
        self.places = {value: place for place, value in enumerate(program.numbers(*_GIVEN))}
        self.given = first = len(self.places)
        for slots in (self.team, self.block):
            self.places |= {value: first + slot for value, slot in slots.taken.items()}
            first += len(slots.sizes)

    def bytes_of(self, number: int) -> Size:
        value = self.program.values[number]
        return value.extent * value.dtype.itemsize

    def _allocate(self) -> None:
        """A value that lives within one separable phase needs room for one block's sequences.

        Blocks are at different steps at any time. So the team's slots change hands between such
        phases, never within one.
        """
        uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for index, phase in enumerate(self.phases):
            for position, step in enumerate(phase.steps):
                for view, _ in views(step):
                    uses[view.value].append((index, position))
        events = []
        for number in uses.keys() & self.program.numbers("scratch"):
            first, last = uses[number][0], uses[number][-1]
            is_local = first[0] == last[0] and self.phases[first[0]].is_separable
            if not is_local:
                first = (first[0], -1) if self.phases[first[0]].is_separable else first
                last = (last[0] + 1, -2) if self.phases[last[0]].is_separable else last
            events += [(first, False, number, is_local), (last, True, number, is_local)]
        for _, is_done, number, is_local in sorted(events):
            slots, size = self.block if is_local else self.team, self.bytes_of(number)
            if is_done:
                slots.release(number)
            else:
                slots.take(number, self._in_block(size) if is_local else size)

    def _in_block(self, size: Size) -> Size:
        share = divide(size, self.sequences)
        assert share is not None
        return share * self.block_size

    def plain(self, item: Any, phase: Phase | None = None) -> Any:
        def special(part: Any, use: str) -> Any:
            if isinstance(part, View):
                return self._view(part, phase is not None and phase.is_separable and use != "table")
            if isinstance(part, Polynomial):
                number = self.polynomials.setdefault(part.terms, len(self.polynomials))
                return {"constant": 0, "polynomial": number}
            if isinstance(part, dict):
                return {name: to_plain(value, special) for name, value in part.items()}
            if hasattr(part, "native_fields") and (extra := part.native_fields()):
                return to_plain(
                    part, lambda x, use: None if x is part else special(x, use)
                ) | special(extra, use)
            return "boolean" if part is torch.bool else None

        return to_plain(item, special)

    def _view(self, view: View, is_in_block: bool) -> dict[str, Any]:
        shape, moves = view.shape, None
        if is_in_block:
            shape = self._in_block(shape[0]), *shape[1:]
            moves = None if view.value in self.block.taken else advance(view, self.sequences)
        layout = view.dtype, shape, view.strides, view.offset, moves or 0
        number = self.layouts.setdefault(layout, len(self.layouts))
        return {"kind": "View", "value": self.places[view.value], "layout": number}


def _work(step: Step) -> Size:
    """Touching an element takes as long as a few multiplications."""
    found = [view for view, use in views(step) if use == "result" or step.multiplications()]
    return step.multiplications() + 4 * sum(product(view.shape) for view in found if view.rank < 4)


def schedule(program: Program) -> Schedule:
    scheduler = _Scheduler(program)
    plain, phases = scheduler.plain, scheduler.phases
    native = {
        "phases": [
            plain({"steps": tuple(p.steps)}, p) | plain({"tokens": p.tokens, "wanted": p.wanted})
            for p in phases
        ]
    }
    fields: Sequence[str] = "type", "shape", "strides", "offset", "advance"
    native |= plain(
        {
            "layouts": tuple(dict(zip(fields, x, strict=True)) for x in scheduler.layouts),
            "symbols": program.symbols,
            "given": scheduler.given,
            "output_bytes": tuple(map(scheduler.bytes_of, program.numbers("output"))),
            "team_bytes": tuple(scheduler.team.sizes),
            "block_bytes": tuple(scheduler.block.sizes),
            "sequences": scheduler.sequences,
            "work": sum(map(_work, program.steps)),
        }
    )
    native["polynomials"] = list(scheduler.polynomials)
    return Schedule(native, [step for phase in phases for step in phase.steps])
