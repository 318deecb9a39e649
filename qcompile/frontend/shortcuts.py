"""Takes a warm call straight to the graph that fits it, past Dynamo's wrapper.

Walking the guards on every module takes a quarter as long as decoding a small model's token. A
native sweep over a snapshot of what they read gives the same answer far sooner.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..facts.checking import Check, Fact, checker, without
from ..facts.expressions import FUNCTION
from ..facts.operations import READS
from ..facts.scripts import Script
from ..facts.snapshot import Snapshot
from ..kernels.cpu import native
from ..torch_internals.tracing.guards import modes, same_layouts

_CALLS_PER_SNAPSHOT = 128
"""A snapshot costs some 20 full checks, so a model that keeps changing gets few."""
_SNAPSHOTS_IN_A_ROW = 4
_KINDS_OF_MODE = 4


@functools.cache
def _native_sweep() -> Callable[..., list[Any] | None] | None:
    try:
        sweep: Callable[..., list[Any] | None] = native.module().sweep
    except ImportError:
        return None
    return sweep


class _QuickCheck:
    def __init__(self, taken: Snapshot, sweep: Callable[..., list[Any] | None]) -> None:
        self.snapshot = taken
        rows = taken.types, taken.namespaces, taken.attributes, taken.lists, taken.dicts
        versions = bytearray(8 * len(taken.dicts) // 3)
        self._sweep = functools.partial(sweep, *rows, taken.tensors, versions)
        self._layouts = taken.layouts
        self._checks_of_layouts: tuple[Callable[..., bool], ...] = ()
        """Each passes only in the modes in which it was made."""
        self.check_rest = checker(taken.remaining)

    def is_unchanged(self) -> bool:
        if (tensors := self._sweep()) is None:
            return False
        for check in self._checks_of_layouts:
            if check(*tensors):
                return True
        if not all(map(_has_layout, tensors, self._layouts)):
            return False
        self._checks_of_layouts = same_layouts(tensors), *self._checks_of_layouts[:_KINDS_OF_MODE]
        return True

    def is_outdated(self) -> bool:
        return self._sweep() is None


def _has_layout(tensor: Any, layout: tuple[Any, ...]) -> bool:
    is_plain = type(tensor) is layout[0] and tensor.layout is layout[3] and not tensor.is_nested
    return is_plain and READS["tensor_layout"](tensor) == layout


@dataclass(eq=False)
class Shortcut:
    """To one graph that covers its whole frame. Each function takes the frame's three arguments."""

    run: Callable[..., Any]
    facts: list[Fact] | None
    """What the graph assumes. None if `check` alone knows."""
    check: Callable[..., bool]
    is_dropped: Callable[[], bool]
    script: Callable[[], Script]
    """All that `run` does. It may raise `Inexpressible`."""

    def __post_init__(self) -> None:
        self.modes = modes()
        self._quick: _QuickCheck | None = None
        self.credit = _SNAPSHOTS_IN_A_ROW * _CALLS_PER_SNAPSHOT
        """Calls earn it, and snapshots spend it."""
        self._of_arguments = Check(without([FUNCTION], self.facts or []))
        """These need no look at the model, and so turn most calls away soonest."""

    def fits_quickly(self, *call: Any) -> bool:
        """If true, then so is `fits`."""
        quick = self._quick
        if quick is None or self.is_dropped() or modes() != self.modes:
            return False
        fits = quick.check_rest(*call) and quick.is_unchanged()
        self.credit += fits
        return fits

    def fits(self, *call: Any) -> bool:
        if self.is_dropped() or (self.facts is not None and modes() != self.modes):
            return False
        return self._of_arguments(*call) and self.check(*call)

    @property
    def snapshot(self) -> Snapshot | None:
        return None if (quick := self._quick) is None else quick.snapshot

    @property
    def has_snapshot(self) -> bool:
        return self._quick is not None

    def take_snapshot(self, function: Any) -> None:
        self._quick = None
        self.credit = min(self.credit + 1, _SNAPSHOTS_IN_A_ROW * _CALLS_PER_SNAPSHOT)
        sweep = _native_sweep()
        if self.credit >= _CALLS_PER_SNAPSHOT and sweep is not None and self.facts is not None:
            self.credit -= _CALLS_PER_SNAPSHOT
            if (taken := Snapshot(self.facts, function)).passes:
                self._quick = _QuickCheck(taken, sweep)

    def drop_outdated_snapshot(self) -> None:
        if (quick := self._quick) is not None and quick.is_outdated():
            self._quick = None


class Shortcuts:
    """One function's, newest first. A call reads the tuple and takes no lock."""

    def __init__(self) -> None:
        self._all: tuple[Shortcut, ...] = ()

    def add(self, shortcut: Shortcut, function: Any) -> None:
        shortcut.take_snapshot(function)
        self._all = shortcut, *(other for other in self._all if not other.is_dropped())

    def find(self, *call: Any) -> Shortcut | None:
        """`call` is the function, its positional arguments and its keywords."""
        for shortcut in self._all:
            if shortcut.fits_quickly(*call):
                return shortcut
        found = next((shortcut for shortcut in self._all if shortcut.fits(*call)), None)
        if found is None or found.has_snapshot:
            # The model may have changed, and snapshots would keep alive the modules that it lost.
            for shortcut in self._all:
                shortcut.drop_outdated_snapshot()
        if found is not None:
            found.take_snapshot(call[0])
        return found
