"""Memory for packed weights. Reading them is bound by the TLB unless they lie in huge pages."""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref

import torch
from torch import Tensor

_SLAB = 64 << 20


def anonymous_pages(size: int) -> mmap.mmap:
    """Address space that takes memory only where it is written."""
    if sys.platform == "linux":
        # Python names MAP_NORESERVE only from 3.13 on.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
        # A kernel without transparent huge pages refuses the advice.
        with contextlib.suppress(OSError, AttributeError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    elif sys.platform == "win32":
        pages = mmap.mmap(-1, size)
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return pages


if sys.platform == "linux":

    class _Slabs:
        """Hands out consecutive runs of pages, since most weights are smaller than a huge one."""

        def __init__(self) -> None:
            self._lock = threading.Lock()
            self._slab: mmap.mmap | None = None
            self._used = 0

        def allocate(self, size: int) -> Tensor:
            rounded = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
            with self._lock:
                if self._slab is None or self._used + rounded > len(self._slab):
                    self._slab, self._used = anonymous_pages(max(rounded, _SLAB)), 0
                slab, start = self._slab, self._used
                self._used += rounded
            run = memoryview(slab)[start : start + size]
            weakref.finalize(run, slab.madvise, mmap.MADV_DONTNEED, start, rounded).atexit = False
            return torch.frombuffer(run, dtype=torch.uint8)

    allocate = _Slabs().allocate

else:

    def allocate(size: int) -> Tensor:
        """Other systems give no huge pages, and would not take back part of a slab."""
        return torch.frombuffer(anonymous_pages(size), dtype=torch.uint8)


def return_freed_memory() -> None:
    """glibc keeps what large temporaries took, for as long as anything small lies above them."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
