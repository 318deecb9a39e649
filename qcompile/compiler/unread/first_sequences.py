"""Ends a graph's call for only its first sequences, where the others just fill a cache."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from ...facts.expressions import Inexpressible
from ...kernels.cpu.phases import count_sequences, split
from ...program.program import Program
from ...program.provider import Bound, Loaded
from ...program.records import rebuild, results, views
from ...program.sizes import Size, divide, symbol
from ...program.steps.attention import Append
from ...program.steps.step import Step
from ...program.values import View
from ..lowering import Parts

_loaded: WeakKeyDictionary[Program, Loaded | None] = WeakKeyDictionary()


def bind_for_first_sequences(
    parts: Parts, constants: Sequence[Any]
) -> Callable[[int], Bound] | None:
    """From a count of sequences, gives what can stand in for the graph's last program.

    The graph's one result then has only that many. None unless it comes straight from that program.
    """
    if not parts.pieces:
        return None
    provider, program, places = parts.pieces[-1]
    if program not in _loaded:
        shorter = for_first_sequences(program) if _ends_with_program(parts) else None
        _loaded[program] = None if shorter is None else provider.load(shorter)
    if (load := _loaded[program]) is None:
        return None
    bound = load([constants[place] for place in places])
    return lambda count: lambda symbols, *tensors: bound([*symbols, count], *tensors)


def _ends_with_program(parts: Parts) -> bool:
    try:
        *_, call, part, result = parts.calls()
    except Inexpressible:
        return False
    is_part = (part.operation, part.operands) == ("operator.getitem", (call, 0))
    return is_part and (call.operation, result.operands) == ("program", (part,))


def for_first_sequences(program: Program) -> Program | None:
    """Takes one more symbol, and gives that many sequences of the output, with the same bits.

    Every write to a cache still happens. None if the last steps do not keep the sequences apart.
    """
    sequences, count = count_sequences(program.steps), symbol(program.symbols)
    phases, outputs = split(program, sequences), program.numbers("output")
    if len(outputs) != 1 or not phases[-1].is_separable:
        return None
    head = [step for phase in phases for step in phase.steps]
    tail: list[Step] = []
    while len(tail) < len(phases[-1].steps) and _can_shorten(head[-1], program):
        tail.insert(0, head.pop())
    output = program.values[number := outputs[0]]
    if output.shape[:1] != (sequences,) or output.strides[0] * sequences != output.extent:
        return None
    if any(view.value == number for view, _ in views(tuple(head))):
        return None
    values = list(program.values)
    values[number] = replace(output, shape=(count, *output.shape[1:]))
    shortened = map(functools.partial(_shortened, sequences=sequences, count=count), tail)
    return Program(program.symbols + 1, tuple(values), (*head, *shortened))


def _tables(step: Step) -> set[View]:
    return {view for view, use in views(step) if use == "table"}


def _can_shorten(step: Step, program: Program) -> bool:
    """It must write nothing of the caller's, and not read one view both by rows and as a table."""
    return (
        not isinstance(step, Append)
        and all(program.values[x.value].role in ("scratch", "output") for x in results(step))
        and _tables(step).isdisjoint(view for view, use in views(step) if use != "table")
    )


def _shortened(step: Step, sequences: Size, count: Size) -> Step:
    tables = _tables(step)

    def shorten(record: Any) -> Any:
        if not isinstance(record, View) or record in tables:
            return record
        rows = divide(record.shape[0], sequences)
        assert rows is not None
        return record.narrowed(0, 0, rows * count)

    return rebuild(step, shorten)
