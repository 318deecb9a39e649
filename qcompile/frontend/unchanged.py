"""Tells in a few microseconds whether some dicts and lists still hold what they did."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ..kernels.cpu import native


@functools.cache
def _native_sweep() -> Callable[..., object] | None:
    try:
        sweep: Callable[..., object] = native.module().sweep
    except ImportError:
        return None
    return sweep


class Unchanged:
    """Note a container before reading it, so that no other thread's write goes unseen."""

    def __init__(self) -> None:
        self._types: list[Any] = []
        self._lists: list[Any] = []
        self._dicts: list[Any] = []
        self._versions = bytearray()

    def note_type(self, value: object) -> None:
        self._types += value, type(value)

    def note_list(self, items: list[Any]) -> None:
        self._lists += items, list(items)

    def note_keys(self, table: dict[Any, Any]) -> None:
        """Keeps none of the values alive."""
        self._note(table, list(dict.keys(table)), ())

    def note_entries(self, table: dict[Any, Any], keys: Iterable[Any]) -> None:
        self._note(table, None, keys)

    def note_dict(self, table: dict[Any, Any], but_for: str = "") -> None:
        """The value of the key `but_for` may change."""
        keys = list(dict.keys(table))
        self._note(table, keys, (key for key in keys if key != but_for))

    def _note(self, table: dict[Any, Any], all_keys: Any, keys: Iterable[Any]) -> None:
        self._dicts += table, all_keys, [x for key in keys for x in (key, table.get(key))]
        self._versions += bytes(8)

    def include(self, other: "Unchanged") -> None:
        self._types += other._types
        self._lists += other._lists
        self._dicts += other._dicts
        self._versions += bytes(len(other._versions))

    def __bool__(self) -> bool:
        """Never true without the native module."""
        sweep = _native_sweep()
        rows: tuple[Any, ...] = self._types, [], [], self._lists, self._dicts, [], self._versions
        return sweep is not None and sweep(*rows) is not None
