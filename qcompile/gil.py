"""Keeps seconds of Python on one thread from holding up the calls on others."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

_SHORT_INTERVAL = 5e-5
_NEVER = 2**30
_lock = threading.Lock()
_settings: list[tuple[float, tuple[int, int, int]]] = []
"""What each use under way found. The first are the program's own."""


@contextlib.contextmanager
def letting_others_run() -> Iterator[None]:
    """Each of torch's operators gives up the GIL, and would wait 5 ms to get it back.

    A full garbage collection keeps it for a third of a second. So only the youngest objects are
    collected until the end, and a trace's temporaries never grow old enough to bring one on.
    """
    with _lock:
        _settings.append((sys.getswitchinterval(), gc.get_threshold()))
        interval, (young, *_) = _settings[0]
        sys.setswitchinterval(min(interval, _SHORT_INTERVAL))
        gc.set_threshold(young, _NEVER, _NEVER)
    try:
        yield
    finally:
        with _lock:
            interval, thresholds = _settings.pop()
            sys.setswitchinterval(interval)
            gc.set_threshold(*thresholds)
