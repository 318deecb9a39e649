"""Facts, and whether they hold for a call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .expressions import ROOTS, Expression, Function, Known, evaluate, reading

CONSTANTS = (int, float, complex, str, bytes, range, slice, frozenset, torch.device, torch.Size)
"""Equal objects of these types can stand for each other."""

_CALLS_BEFORE_WRITING = 4
"""Writing a function takes as long as ten evaluations."""


class Fact(NamedTuple):
    question: Expression
    answer: Any
    """A constant or a tuple is compared by value, and anything else by identity."""


def _by_value(answer: object) -> bool:
    return type(answer) in CONSTANTS or isinstance(answer, tuple)


def is_answer(found: Any, answer: Any) -> bool:
    return found is answer or (
        _by_value(answer) and type(found) is type(answer) and found == answer
    )


def known_from(function: Any, args: Any, kwargs: Any) -> Known:
    return dict(zip(ROOTS, (function, args, kwargs), strict=True))


def without(roots: Iterable[Expression], facts: Sequence[Fact]) -> list[Fact]:
    """The facts that depend on none of the roots."""
    left_out = reading(roots, (question for question, _ in facts))
    return [fact for fact in facts if fact.question not in left_out]


def hold(facts: Sequence[Fact], known: Known) -> bool:
    try:
        return all(is_answer(evaluate(question, known), answer) for question, answer in facts)
    except Exception:  # Reading an attribute may raise anything, and it did not before.
        return False


def checker(facts: Sequence[Fact]) -> Callable[[Any, Any, Any], bool]:
    """`hold` as a function of the roots."""
    function = Function(ROOTS)
    for question, answer in facts:
        found, expected = function.name(question), function.name(answer)
        differs = f"{found} is not {expected}"
        if _by_value(answer):
            differs = f"type({found}) is not {function.name(type(answer))} or {found} != {expected}"
        function.add(f"if {differs}: return False")
    run = function.returning(True)

    def check(*roots: Any) -> bool:
        try:
            return bool(run(*roots))
        except Exception:  # As in `hold`.
            return False

    return check


class Check:
    """`checker`, for facts that may be many and seldom checked."""

    def __init__(self, facts: Sequence[Fact]) -> None:
        self.facts = facts
        self._calls = 0
        self._written: Callable[[Any, Any, Any], bool] | None = None

    def __call__(self, function: Any, args: Any, kwargs: Any) -> bool:
        if self._written is None:
            self._calls += 1
            if self._calls <= _CALLS_BEFORE_WRITING:
                return hold(self.facts, known_from(function, args, kwargs))
            self._written = checker(self.facts)
        return self._written(function, args, kwargs)
