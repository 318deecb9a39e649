"""Expressions over a call's arguments and the objects that it can reach."""

import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .operations import OPERATIONS


class Inexpressible(Exception):
    """Says what has no form as data."""


class Expression:
    """An operand that is no expression stands for itself. Equal only to itself."""

    __slots__ = ("operands", "operation")

    def __init__(self, operation: str, *operands: Any) -> None:
        self.operation, self.operands = operation, operands

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(f'{x!r:.200}' for x in self.operands)})"


ROOTS = FUNCTION, ARGS, KWARGS = tuple(map(Expression, ("function", "args", "kwargs")))
"""What a call starts from. A compiled model's `function` is the same on every call."""

Known = dict[Expression, Any]


def evaluate(item: Any, known: Known) -> Any:
    """`known` starts with the roots, and gains the value of each expression on the way."""
    if type(item) is not Expression:
        return item
    if item not in known:
        known[item] = OPERATIONS[item.operation](*[evaluate(x, known) for x in item.operands])
    return known[item]


def substitute(item: Any, replaced: Known) -> Any:
    """`replaced` starts with what to replace, and gains each expression on the way."""
    if type(item) is not Expression:
        return item
    if item not in replaced:
        operands = [substitute(x, replaced) for x in item.operands]
        is_same = all(new is old for new, old in zip(operands, item.operands, strict=True))
        replaced[item] = item if is_same else Expression(item.operation, *operands)
    return replaced[item]


def in_order(items: Iterable[Any]) -> list[Expression]:
    """Each expression among and within the items, once, after its operands."""
    seen: dict[Expression, None] = {}

    def visit(item: Any) -> None:
        if type(item) is Expression and item not in seen:
            for operand in item.operands:
                visit(operand)
            seen[item] = None

    for item in items:
        visit(item)
    return list(seen)


def reading(roots: Iterable[Expression], items: Iterable[Any]) -> set[Expression]:
    """The expressions among and within the items that depend on one of the roots."""
    found = set(roots)
    for item in in_order(items):
        if any(type(x) is Expression and x in found for x in item.operands):
            found.add(item)
    return found


_SYNTAX = {
    "item": "{}[{}]",
    "is": "{} is {}",
    "add": "{} + {}",
    "mul": "{} * {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
}
"""The commonest operations, which would each cost a call."""


class Function:
    """Writes expressions as one Python function, which runs ten times as fast as `evaluate`.

    Operands reach it as globals, so no text of theirs is ever read as code.
    """

    def __init__(
        self, roots: Sequence[Expression], extra: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        self._operations = OPERATIONS | dict(extra or {})
        self._names = {root: f"root{index}" for index, root in enumerate(roots)}
        self._lines = [f"def run({', '.join(self._names.values())}):"]
        self._scope: dict[str, Any] = {}
        self._last_reads: dict[str, int] = {}

    def name(self, item: Any) -> str:
        """Adds the lines that compute the item, unless earlier ones do."""
        if type(item) is not Expression:
            self._scope[name := f"c{id(item)}"] = item
            return name
        if item not in self._names:
            text = self._text(item.operation, item.operands)
            self._names[item] = f"v{len(self._names)}"
            self.add(f"{self._names[item]} = {text}")
            read = (self._names[x] for x in item.operands if type(x) is Expression)
            self._last_reads.update(dict.fromkeys(read, len(self._lines) - 1))
        return self._names[item]

    def _text(self, operation: str, operands: Sequence[Any]) -> str:
        if operation == "attribute" and _is_name(operands[1]):
            return f"{self.name(operands[0])}.{operands[1]}"
        names = list(map(self.name, operands))
        if operation in _SYNTAX:
            return _SYNTAX[operation].format(*names)
        return f"{self.name(self._operations[operation])}({', '.join(names)})"

    def add(self, line: str) -> None:
        self._lines.append(f" {line}")

    def returning(self, item: Any, frees: bool = False) -> Callable[..., Any]:
        """With `frees`, each value is dropped once no other expression needs it."""
        self.add(f"return {(result := self.name(item))}")
        for name, line in self._last_reads.items() if frees else ():
            self._lines[line] += f"; del {name}" * (name != result)
        exec(compile("\n".join(self._lines), "<qcompile>", "exec"), self._scope)
        function: Callable[..., Any] = self._scope.pop("run")
        return function


def _is_name(text: object) -> bool:
    return (
        isinstance(text, str)
        and text.isascii()
        and text.isidentifier()
        and not keyword.iskeyword(text)
    )
