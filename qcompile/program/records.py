"""Walks, writes and reads the frozen dataclasses that programs are made of, by their fields."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeVar

import torch

from .sizes import Polynomial
from .values import ProgramError, View

Record = TypeVar("Record")

_DTYPES = {str(x).removeprefix("torch."): x for x in vars(torch).values() if type(x) is torch.dtype}


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _use(hint: Any) -> str | None:
    if typing.get_origin(hint) is Annotated:
        return str(typing.get_args(hint)[1])
    return next(filter(None, map(_use, typing.get_args(hint))), None)


def _uses(record: object) -> tuple[tuple[str, str], ...]:
    """The name and the use of each field."""
    kind: Any = type(record)
    return _uses_by_kind(kind)


@functools.cache
def _uses_by_kind(kind: type) -> tuple[tuple[str, str], ...]:
    if kind is Polynomial or not dataclasses.is_dataclass(kind):
        return ()
    return tuple((name, _use(hint) or "rows") for name, hint in _hints(kind).items())


def views(record: Any, use: str = "rows") -> Iterator[tuple[View, str]]:
    """Each view within a record, and its use: `rows`, `table` or `result`."""
    if isinstance(record, View):
        yield record, use
    elif isinstance(record, tuple):
        for item in record:
            yield from views(item, use)
    else:
        for name, inner in _uses(record):
            yield from views(getattr(record, name), inner)


def results(record: Any) -> Iterator[View]:
    return (view for view, use in views(record) if use == "result")


def rebuild(record: Record, change: Callable[[Any], Any]) -> Record:
    """A copy in which `change` has had each record, innermost first."""
    parts: Any
    if isinstance(record, tuple):
        parts = tuple(rebuild(item, change) for item in record)
    elif isinstance(record, View):
        parts = change(record)
    elif fields := _uses(record):
        parts = change(
            type(record)(*(rebuild(getattr(record, name), change) for name, _ in fields))
        )
    else:
        parts = record
    return typing.cast(Record, parts)


Special = Callable[[Any, str], Any]
"""Gets an item and its use, and gives its plain form, or None for the usual one."""


def to_plain(item: Any, special: Special = lambda *_: None, use: str = "rows") -> Any:
    """Dicts, lists, strings and numbers. A record becomes a dict that names its `kind`."""
    if item is None or isinstance(item, int | float | str):
        return item
    if (plain := special(item, use)) is not None:
        return plain
    if isinstance(item, tuple):
        return [to_plain(part, special, use) for part in item]
    if isinstance(item, Polynomial):
        return to_plain(item.terms)
    if isinstance(item, torch.dtype):
        return str(item).removeprefix("torch.")
    fields = {name: to_plain(getattr(item, name), special, u) for name, u in _uses(item)}
    return {"kind": type(item).__name__, **fields}


def from_plain(plain: Any, hint: Any) -> Any:
    """The inverse of `to_plain`. Only the types that `hint` allows can come out."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return from_plain(plain, options[0])
    if origin in (typing.Union, types.UnionType):
        hint = next((option for option in options if _could_be(plain, option)), hint)
        if typing.get_origin(hint) is not origin:
            return from_plain(plain, hint)
    elif _could_be(plain, hint):
        if origin is tuple:
            return tuple(from_plain(item, options[0]) for item in plain)
        if hint is Polynomial:
            return Polynomial(from_plain(plain, _hints(hint)["terms"]))
        if isinstance(plain, dict):
            return _record(plain, _kind_of(plain, hint))
        return _DTYPES[plain] if hint is torch.dtype else plain
    raise ProgramError(f"expected {getattr(hint, '__name__', hint)}, got {plain!r:.80}")


def _kind_of(plain: dict[str, Any], hint: Any) -> type | None:
    kinds = [hint, *hint.__subclasses__()] if isinstance(hint, type) else []
    named = (kind for kind in kinds if kind.__name__ == plain.get("kind"))
    return next(filter(dataclasses.is_dataclass, named), None)


def _record(plain: dict[str, Any], kind: Any) -> Any:
    hints = _hints(kind)
    try:
        return kind(**{k: from_plain(v, hints[k]) for k, v in plain.items() if k != "kind"})
    except (KeyError, TypeError) as error:
        raise ProgramError(f"the fields of {kind.__name__} do not fit: {error}") from None


def _could_be(plain: Any, hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin is Annotated:
        return _could_be(plain, typing.get_args(hint)[0])
    if origin is Literal:
        return plain in typing.get_args(hint)
    if origin is tuple or hint is Polynomial:
        return isinstance(plain, list)
    if hint is torch.dtype:
        return isinstance(plain, str) and plain in _DTYPES
    if isinstance(plain, dict):
        return _kind_of(plain, hint) is not None
    return type(plain) is hint or (hint is float and type(plain) is int)
