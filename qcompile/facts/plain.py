"""Expressions as lists, dicts, strings and numbers, for JSON."""

import sys
import weakref
from collections.abc import Container, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch

from .expressions import Expression, Inexpressible, in_order

_SCALARS = (type(None), bool, int, float, str)
_OF_TORCH = (torch.dtype, torch.layout, torch.memory_format)


def to_plain(items: Sequence[Any], roots: Sequence[Expression]) -> dict[str, Any]:
    """Each expression is a row. An operand `[n]` stands for the nth, counted from the roots."""
    rows = [item for item in in_order(items) if item not in roots]
    numbers = {item: number for number, item in enumerate((*roots, *rows))}

    def operand(item: Any) -> Any:
        return [numbers[item]] if type(item) is Expression else _constant(item)

    table = [[row.operation, *map(operand, row.operands)] for row in rows]
    return {"rows": table, "items": list(map(operand, items))}


def from_plain(
    plain: Mapping[str, Any], roots: Sequence[Expression], operations: Container[str]
) -> list[Any]:
    """Raises a LookupError for an operation that is not listed, or a module that is not loaded."""
    made = list(roots)

    def operand(item: Any) -> Any:
        return made[item[0]] if type(item) is list else _from_constant(item)

    for operation, *operands in plain["rows"]:
        if operation not in operations:
            raise LookupError(f"there is no operation {operation}")
        made.append(Expression(operation, *map(operand, operands)))
    return list(map(operand, plain["items"]))


def _constant(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) in (tuple, torch.Size):
        return {"tuple": list(map(_constant, value))}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if value is Ellipsis:
        return {"named": ["builtins", "Ellipsis"]}
    if type(value) is torch.device:
        return {"device": str(value)}
    if isinstance(value, _OF_TORCH):
        return {"named": str(value).split(".")}
    home = sys.modules.get(value.get("__name__", "")) if type(value) is dict else None
    if home is not None and vars(home) is value:
        return {"named": [home.__name__, "__dict__"]}
    if isinstance(value, ModuleType | type | FunctionType):
        is_module = isinstance(value, ModuleType)
        path = [value.__name__] if is_module else [value.__module__, *value.__qualname__.split(".")]
        try:
            if _named(*path) is value:
                return {"named": path}
        except LookupError:
            pass
    value = value() if type(value) is weakref.ref else value
    name = getattr(value, "__name__", f"one particular {type(value).__name__}")
    raise Inexpressible(f"another process could not find {name}")


def _from_constant(plain: Any) -> Any:
    if type(plain) is not dict:
        return plain
    ((kind, value),) = plain.items()
    if kind == "tuple":
        return tuple(map(_from_constant, value))
    if kind == "named":
        return _named(*value)
    return bytes.fromhex(value) if kind == "bytes" else torch.device(value)


def _named(module: str, *names: str) -> Any:
    """Imports nothing."""
    found: Any = sys.modules[module]
    for name in names:
        found = vars(found) if name == "__dict__" else vars(found)[name]
    return found
