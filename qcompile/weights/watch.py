"""Notices writes to a weight's storage, so that a call has every update that returned before it.

A poll arms the storage's tripwire, and only then is the weight checksummed. So a write that asks
torch for its pointer later trips the wire, whether through `.data` or a fused optimizer, and one
that ended earlier is in the checksum. That leaves the writers who had their pointer already:

- An in-place method of the weight itself raises its version when it ends, and calls check that.
- Any other operation holds the weight, or another tensor on its storage, and so does a NumPy view.
  If the use counts show no such holder once the wire is armed, there is no such writer.
- If they show one, each call checksums the weight until the holder has gone. Where NumPy can have
  the memory, that is all. Elsewhere a holder that stays is most likely a kept `state_dict()`, and
  only an operation under way could write through it unseen. There is none if no other thread
  exists. Otherwise we assume none once the bytes have stood still for `PATIENCE`, and still look
  again when a holder lets go.

Memory that other processes or libraries own is checksummed on every call. Nothing here moves,
protects or resizes memory, so a write behaves as it does in eager.
"""

import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, UntypedStorage

from ..torch_internals.tensors import address, storage_uses, tensor_uses, version
from ..torch_internals.tripwire import is_allocated_by_torch, is_borrowed, tripwire

PATIENCE = 1.0
"""In seconds."""

LOCK = threading.RLock()
"""Held while polling and folding."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )

_ATTRIBUTE = "qcompile_watch"


class Watch:
    """The one watcher of a storage: a second would hide writes from the first by arming again.

    It hangs on the storage, so that it and its constants are freed with the weight.
    """

    def __init__(self) -> None:
        self.generation = 0
        """Rises whenever there may have been a write."""
        self.constants: dict[tuple[Hashable, ...], Any] = {}
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        """Whatever relies on this generation, to be told with `release()`."""
        self.is_armed = ctypes.c_bool(True)
        self.is_quiet = True
        """Whether the next write will show in `is_armed`, a stamp or a use count."""
        self.is_exposed = False
        """Whether it can be written without torch, and so will not become quiet."""
        self.is_held = False
        """Whether a write may be under way that shows only when its holder lets go."""

    stamp: Callable[[Tensor], Hashable] = staticmethod(version)
    """Changes when an operation on the tensor itself ends."""

    def has_stamp(self, tensor: Tensor) -> bool:
        return True

    @staticmethod
    def find(tensor: Tensor) -> "Watch | None":
        watch: Watch | None = getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
        return watch

    @staticmethod
    def on(tensor: Tensor) -> "Watch":
        if (watch := Watch.find(tensor)) is None:
            storage = tensor.untyped_storage()
            watch = _XlaWatch() if tensor.device.type == "xla" else _MemoryWatch(storage)
            vars(storage)[_ATTRIBUTE] = watch
        return watch

    def poll(self, weights: Sequence[Tensor], aliases: Sequence[Tensor]) -> None:
        """`weights` are the model's tensors on the storage, and `aliases` the caller's own."""
        raise NotImplementedError

    def note_change(self) -> None:
        """The checksum has found other bytes."""
        self.release_users()

    def invalidate(self) -> None:
        self.generation += 1
        self.release_users()

    def release_users(self) -> None:
        for user in list(self.users):
            user.release()

    def remove(self, storage: UntypedStorage) -> None:
        self.invalidate()
        self.constants.clear()
        del vars(storage)[_ATTRIBUTE]


class _MemoryWatch(Watch):
    def __init__(self, storage: UntypedStorage) -> None:
        super().__init__()
        self._wire = tripwire(storage)
        self.is_armed, self.is_quiet = self._wire.is_armed, False
        self._memory = 0, False
        """Where the storage last lay, and whether only torch in this process reaches it there."""
        self._still_since = 0.0
        self._is_waiting = False

    def has_stamp(self, tensor: Tensor) -> bool:
        return not tensor.is_inference()

    def poll(self, weights: Sequence[Tensor], aliases: Sequence[Tensor]) -> None:
        if self.is_quiet and self.is_armed:
            return
        self.is_quiet = False
        # Before arming, since a warm call reads the wire first and then its binding.
        self.invalidate()
        if not self.is_armed and self._is_private(aliases[0]):
            self._wire.arm()
            self._still_since = time.monotonic()
        storage = aliases[0].untyped_storage()
        has_others = next(storage_uses([storage])) > 1 + len(weights) + len(aliases)
        # `numpy()` makes a storage unresizable, but a mapped one is so from the start.
        self.is_exposed = not self._memory[1] or (has_others and not storage.resizable())
        self.is_held = has_others or any(tensor_uses(x) > 1 or x.is_inference() for x in weights)
        self._is_waiting = self.is_held and _has_other_threads()
        is_early = self._is_waiting and time.monotonic() - self._still_since < PATIENCE
        self.is_quiet = not (self.is_exposed or is_early)

    def note_change(self) -> None:
        super().note_change()
        if self._is_waiting:
            self.is_quiet, self._still_since = False, time.monotonic()

    def remove(self, storage: UntypedStorage) -> None:
        super().remove(storage)
        self._wire.remove(storage)

    def _is_private(self, tensor: Tensor) -> bool:
        start = address(tensor) - int(tensor.storage_offset()) * tensor.element_size()
        if self._memory[0] != start:
            storage = tensor.untyped_storage()
            is_private = is_allocated_by_torch(storage) or (
                _is_private_file_map(tensor) and not is_borrowed(storage)
            )
            self._memory = start, is_private
        return self._memory[1]


class _XlaWatch(Watch):
    """An XLA tensor is a value. A write replaces it whole, so its stamp shows every one."""

    @staticmethod
    def stamp(tensor: Tensor) -> Hashable:
        """An operation gives the tensor a new id, and a copy from the host a new buffer."""
        xla = sys.modules["torch_xla"]._XLAC
        (is_pending,) = xla._check_tensor_need_materialization([tensor])
        buffers = () if is_pending else xla._get_tensors_handle([tensor])
        return xla._xla_get_tensor_id(tensor), *buffers

    def poll(self, weights: Sequence[Tensor], aliases: Sequence[Tensor]) -> None:
        sys.modules["torch_xla"]._XLAC._xla_sync_multi(list(weights), [], wait=True)
        # The clones share the buffers, so that no later one can get their handles.
        self._clones = [weight.detach().clone() for weight in weights]


def _has_other_threads() -> bool:
    """Collectives write from threads that Python does not know."""
    has_collectives = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_collectives or len(sys._current_frames()) > 1


def _is_private_file_map(tensor: Tensor) -> bool:
    """Such as `from_pretrained` gives. No other process writes to it."""
    maps, start = Path("/proc/self/maps"), address(tensor)
    if not tensor.is_cpu or not maps.exists():
        return False
    # Line by line, since weights lie before the thousands of lines for libraries.
    with maps.open("rb") as lines:
        for line in lines:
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
    """Covers the shape, the dtype and every element, without tripping the wire."""
    if tensor.is_cuda:
        # An update that has returned may still be running on another stream.
        torch.cuda.synchronize(tensor.device)
    if not (tensor.is_cpu and (tensor.is_contiguous() or tensor.mT.is_contiguous())):
        tensor = tensor.to("cpu", memory_format=torch.contiguous_format).contiguous()
    hasher = xxhash.xxh3_128(
        f"{tensor.dtype}{tuple(tensor.shape)}{tensor.is_contiguous()}".encode()
    )
    hasher.update(raw_bytes(tensor))
    return hasher.hexdigest()
