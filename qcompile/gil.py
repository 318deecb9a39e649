"""Keeps seconds of Python on one thread from holding up the calls on others."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_SHORT_INTERVAL = 5e-5
_lock = threading.Lock()
_intervals: list[float] = []
"""What each use under way found. The first is the program's own."""


@contextlib.contextmanager
def letting_others_run() -> Iterator[None]:
    """Each of torch's operators gives up the GIL, and would wait 5 ms to get it back."""
    with _lock:
        _intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(min(_intervals[0], _SHORT_INTERVAL))
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_intervals.pop())
