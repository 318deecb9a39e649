"""Takes a warm call straight to the graph that fits it, past Dynamo's wrapper.

Walking the guards on every module takes a quarter as long as decoding a small model's token. A
native sweep over a snapshot of what they read gives the same answer far sooner.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..kernels.cpu import native
from ..torch_internals.dynamo import Outcome, direct_call, is_dropped
from ..torch_internals.guards import SplitGuards, split_guards

Arguments = dict[str, Any]
"""A traced frame's, by name. Its `function` is the same on every call."""

_CALLS_PER_SNAPSHOT = 128
"""A snapshot costs some 20 walks of the guards, so a model that keeps changing gets few."""
_SNAPSHOTS_IN_A_ROW = 4


@functools.cache
def _native_sweep() -> Callable[..., list[Any] | None] | None:
    try:
        sweep: Callable[..., list[Any] | None] = native.module().sweep
    except ImportError:
        return None
    return sweep


class _QuickGuards:
    def __init__(self, split: SplitGuards, sweep: Callable[..., list[Any] | None]) -> None:
        taken = split.snapshot
        rows = taken.types, taken.namespaces, taken.attributes, taken.lists, taken.dicts
        versions = bytearray(8 * len(taken.dicts) // 3)
        self._sweep = functools.partial(sweep, *rows, taken.tensors, versions)
        self._check_tensors = split.check_tensors
        self.check_rest = split.check_rest

    def is_unchanged(self) -> bool:
        tensors = self._sweep()
        return tensors is not None and self._check_tensors(*tensors)

    def is_outdated(self) -> bool:
        """Unlike the check of the tensors, this does not depend on the thread's modes."""
        return self._sweep() is None


class Shortcut:
    """To the code of one graph that covers its whole frame."""

    def __init__(self, outcome: Outcome, scope: dict[str, Any]) -> None:
        assert outcome.code is not None
        self.run = direct_call(outcome.code, scope)
        self.guards = outcome.guards
        self._scope = scope
        self._quick: _QuickGuards | None = None
        self._credit = _SNAPSHOTS_IN_A_ROW * _CALLS_PER_SNAPSHOT
        """Calls earn it, and snapshots spend it."""

    def fits_quickly(self, arguments: Arguments) -> bool:
        """If true, then the guards pass."""
        quick = self._quick
        if quick is None or is_dropped(self.guards):
            return False
        fits = quick.check_rest(arguments) and quick.is_unchanged()
        self._credit += fits
        return fits

    def fits(self, arguments: Arguments) -> bool:
        """By Dynamo's own guards."""
        return not is_dropped(self.guards) and bool(self.guards.check(arguments))

    @property
    def has_snapshot(self) -> bool:
        return self._quick is not None

    def take_snapshot(self, arguments: Arguments) -> None:
        self._quick = None
        self._credit = min(self._credit + 1, _SNAPSHOTS_IN_A_ROW * _CALLS_PER_SNAPSHOT)
        if self._credit >= _CALLS_PER_SNAPSHOT and (sweep := _native_sweep()) is not None:
            self._credit -= _CALLS_PER_SNAPSHOT
            split = split_guards(self.guards, "function", arguments["function"], self._scope)
            if split is not None and self.guards.check(arguments):
                self._quick = _QuickGuards(split, sweep)

    def drop_outdated_snapshot(self) -> None:
        if (quick := self._quick) is not None and quick.is_outdated():
            self._quick = None


class Shortcuts:
    """One function's, newest first. A call reads the tuple and takes no lock."""

    def __init__(self) -> None:
        self._all: tuple[Shortcut, ...] = ()

    def add(self, shortcut: Shortcut, arguments: Arguments) -> None:
        shortcut.take_snapshot(arguments)
        self._all = shortcut, *(other for other in self._all if not is_dropped(other.guards))

    def find(self, arguments: Arguments) -> Shortcut | None:
        for shortcut in self._all:
            if shortcut.fits_quickly(arguments):
                return shortcut
        found = next((shortcut for shortcut in self._all if shortcut.fits(arguments)), None)
        if found is None or found.has_snapshot:
            # The model may have changed, and snapshots would keep alive the modules that it lost.
            for shortcut in self._all:
                shortcut.drop_outdated_snapshot()
        if found is not None:
            found.take_snapshot(arguments)
        return found
