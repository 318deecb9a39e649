"""Zeroed memory for caches, in the huge pages that earlier ones left.

A fresh huge page can take milliseconds, where the kernel must compact memory first or a hypervisor
has taken the free pages back. A cache that is made for one call would pay that on each call.
"""

import collections
import contextlib
import ctypes
import mmap
import sys
import weakref

from . import memory

_HUGE_PAGE = 2 << 20
_MOST_KEPT = 128 << 20
"""Of each spare mapping."""

if sys.platform == "linux":
    _spares: collections.deque[mmap.mmap] = collections.deque(maxlen=2)
    """All zeros. Continuous batching makes two caches. A finalizer could not take a lock."""

    def zeros(size: int) -> memoryview:
        """They take memory only where they are written, or where an earlier cache was."""
        if size < 2 * _HUGE_PAGE:
            return memoryview(memory.anonymous_pages(size))
        pages = _take_spare(size) or memory.anonymous_pages(size)
        given = memoryview(pages)[:size]
        weakref.finalize(given, _keep, pages, size).atexit = False
        return given

    def _take_spare(size: int) -> mmap.mmap | None:
        """The smallest that fits, but not one that a far larger cache may come back for."""
        # There may be none, or another thread may take it first.
        with contextlib.suppress(ValueError):
            pages = min((x for x in _spares.copy() if size <= len(x) <= 8 * size), key=len)
            _spares.remove(pages)
            return pages
        return None

    def _keep(pages: mmap.mmap, used: int) -> None:
        """What cannot be cleared is unmapped, as where the memory is locked."""
        with contextlib.suppress(OSError, AttributeError):
            _clear(pages, used)
            _spares.append(pages)

    def _clear(pages: mmap.mmap, used: int) -> None:
        """The kernel takes back whatever it needs of the kept pages, which then read as zeros."""
        base, done = ctypes.addressof(ctypes.c_char.from_buffer(pages)), 0
        for start in range(-base % _HUGE_PAGE, min(used, _MOST_KEPT) - _HUGE_PAGE + 1, _HUGE_PAGE):
            if _is_resident(base + start):
                ctypes.memset(base + start, 0, _HUGE_PAGE)
                pages.madvise(mmap.MADV_DONTNEED, done, start - done)
                pages.madvise(mmap.MADV_FREE, start, _HUGE_PAGE)
                done = start + _HUGE_PAGE
        if done < used:
            pages.madvise(mmap.MADV_DONTNEED, done, used - done)

    def _is_resident(start: int) -> bool:
        """Whether all of a huge page is, so that clearing it takes no more memory."""
        flags = (ctypes.c_char * (_HUGE_PAGE // mmap.PAGESIZE))()
        failed = _libc.mincore(ctypes.c_void_p(start), ctypes.c_size_t(_HUGE_PAGE), flags)
        return not failed and 0 not in flags.raw

    _libc = ctypes.CDLL(None)

else:

    def zeros(size: int) -> memoryview:
        """Other systems give no huge pages."""
        return memoryview(memory.anonymous_pages(size))
