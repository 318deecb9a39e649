"""Notices writes to a weight's storage.

A storage is marked copy-on-write, and whatever asks torch for write access clears the mark. That
sees fused optimizers and `.data`, which version counters miss. Storage that cannot be marked
(shared memory, NumPy's) counts as written on every call, and its content decides.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, UntypedStorage

from ..torch_internals.tensors import address, move_to_own_memory, unmark
from .marks import marks_for

LOCK = threading.RLock()
"""Held while marking and folding."""


class Watch:
    """The one watcher of a storage: a second would hide writes from the first by marking again.

    It hangs on the storage, so that it and its constants are freed with the weight.
    """

    epoch = 0
    """Counts markings of any storage. While it stands still, a mark means no write."""

    def __init__(self) -> None:
        self.generation = 0
        self.constants: dict[tuple[Hashable, ...], Any] = {}
        self._markable = True

    @staticmethod
    def find(tensor: Tensor) -> "Watch | None":
        watch: Watch | None = getattr(tensor.untyped_storage(), "qcompile_watch", None)
        return watch

    @staticmethod
    def poll(tensor: Tensor) -> "Watch":
        """The storage's watch, with `generation` raised if there may have been a write."""
        watch, marks = Watch.find(tensor), marks_for(tensor.device)
        if watch is None:
            watch = Watch._attach(tensor)
        elif watch._markable and marks.is_marked(tensor):
            return watch
        watch.generation += 1
        if watch._markable:
            # Before marking, since callers read the mark first and then the epoch.
            Watch.epoch += 1
            watch._markable = marks.mark(tensor)
        return watch

    def invalidate(self) -> None:
        self.generation += 1
        Watch.epoch += 1

    @staticmethod
    def _attach(tensor: Tensor) -> "Watch":
        if not tensor.untyped_storage().resizable() and _is_private_file_map(tensor):
            move_to_own_memory(tensor)
        storage = tensor.untyped_storage()
        watch = vars(storage)["qcompile_watch"] = Watch()
        vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
        return watch


def _resize(reference: "weakref.ref[UntypedStorage]", size: int) -> Any:
    """Torch fails on the first write to a storage resized while marked, as by offloading."""
    storage = reference()
    assert storage is not None
    unmark(storage)
    return UntypedStorage.resize_(storage, size)


def _is_private_file_map(tensor: Tensor) -> bool:
    """Such as `from_pretrained` gives. No other process sees it, so moving it loses nothing."""
    maps, start = Path("/proc/self/maps"), address(tensor)
    if not tensor.is_cpu or not maps.exists():
        return False
    for line in maps.read_bytes().splitlines():
        span, _, details = line.partition(b" ")
        low, _, high = span.partition(b"-")
        if start < int(high, 16):
            permissions, _, _, inode = details.split()[:4]
            return int(low, 16) <= start and permissions.endswith(b"p") and inode != b"0"
    return False


def raw_bytes(tensor: Tensor) -> Any:
    """A buffer over a dense CPU tensor's memory, valid while the tensor lives."""
    return (ctypes.c_char * tensor.nbytes).from_address(address(tensor))


def content_hash(tensor: Tensor) -> str:
    """Covers the shape, the dtype and every element, without clearing the mark."""
    if not (tensor.is_cpu and (tensor.is_contiguous() or tensor.mT.is_contiguous())):
        tensor = tensor.to("cpu", memory_format=torch.contiguous_format).contiguous()
    hasher = xxhash.xxh3_128(
        f"{tensor.dtype}{tuple(tensor.shape)}{tensor.is_contiguous()}".encode()
    )
    hasher.update(raw_bytes(tensor))
    return hasher.hexdigest()
