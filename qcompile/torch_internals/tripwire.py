"""A flag in a storage that torch itself lowers when anything asks it for a write pointer.

Torch keeps that flag for copy-on-write, and offers only `_lazy_clone` to raise it. That is unsafe
beside a writer: for a moment the memory has two owners, and a write then moves it under everyone
else. So this module stores to `c10::StorageImpl` itself, once a probe has confirmed its layout.

Recent torch calls a hook, the materializer, and then clears it. Ours does nothing, so the memory
and its owner are never touched, and any number of threads may trip the wire at once. Older torch
has no hook. There the storage gets a copy-on-write context that was built aside and has one owner,
so no write ever copies, and a writer looks at it only once the flag, which is stored last, is up.
Taking that context off is torch's code, which two writers must not enter in the same microsecond.
"""

import ctypes
import functools
import weakref
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage

_DO_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
"""A C function that has no effect, needs no GIL and ignores its argument."""


class _StorageImpl(ctypes.Structure):
    _fields_ = (
        ("vtable", ctypes.c_size_t),
        ("uses", ctypes.c_uint32),
        ("weak_uses", ctypes.c_uint32),
        ("data", ctypes.c_size_t),
        ("owner", ctypes.c_size_t * 2),  # A deleter and its argument, in either order.
        ("device", ctypes.c_size_t),
        ("nbytes", ctypes.c_size_t),
        ("other_flags", ctypes.c_bool * 3),
        ("checks_writes", ctypes.c_bool),
        ("materializer", ctypes.c_size_t),  # Older torch has the allocator here.
    )


def _fields(storage: UntypedStorage) -> _StorageImpl:
    """Valid while the storage lives."""
    return _StorageImpl.from_address(storage._cdata)


def _scratch(nbytes: int) -> tuple[Tensor, _StorageImpl]:
    tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    return tensor, _fields(tensor.untyped_storage())


class Tripwire:
    """One storage's wire. Use it only while holding that storage. This one cannot be armed."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.is_armed = ctypes.c_bool(False)
        """Reading its truth runs no Python."""

    def arm(self) -> None: ...

    def remove(self, storage: UntypedStorage) -> None: ...


class _InStorage(Tripwire):
    def __init__(self, storage: UntypedStorage) -> None:
        self._fields = _fields(storage)
        self.is_armed = ctypes.c_bool.from_buffer(self._fields, _StorageImpl.checks_writes.offset)

    def remove(self, storage: UntypedStorage) -> None:
        storage.data_ptr()


class _Materializer(_InStorage):
    def arm(self) -> None:
        # A writer clears the hook and then the flag. In this order, none leaves just the flag up.
        self._fields.checks_writes = True
        self._fields.materializer = _DO_NOTHING


class _CopyOnWrite(_InStorage):
    _keepers: ClassVar[dict[int, tuple[Tensor, _StorageImpl]]] = {}
    """Torch can only wrap memory that it allocated, so an empty tensor owns a mapping meanwhile."""

    def __init__(self, storage: UntypedStorage) -> None:
        super().__init__(storage)
        self._key = storage._cdata
        self._on_death = weakref.finalize(storage, self._drop_keeper)
        self._on_death.atexit = False

    def _drop_keeper(self) -> None:
        # The garbage collector may also finalize a storage that tensors still use.
        if self._fields.uses <= 1:
            self._keepers.pop(self._key, None)

    def arm(self) -> None:
        fields, (scratch, aside) = self._fields, _scratch(1)
        if fields.data not in fields.owner:
            unowned = tuple(fields.data if x == aside.data else _DO_NOTHING for x in aside.owner)
            _, kept = self._keepers[self._key] = _scratch(0)
            kept.owner, fields.owner = tuple(fields.owner), unowned
        own = aside.data, tuple(aside.owner)
        try:
            aside.data, aside.owner = fields.data, tuple(fields.owner)
            torch._lazy_clone(scratch)
            fields.owner, fields.checks_writes = tuple(aside.owner), True
        finally:
            aside.data, aside.owner = own

    def remove(self, storage: UntypedStorage) -> None:
        super().remove(storage)
        self._on_death.detach()
        keeper = self._keepers.pop(self._key, None)
        if keeper is not None and _DO_NOTHING in self._fields.owner:
            fields, (_, kept) = self._fields, keeper
            fields.owner, kept.owner = tuple(kept.owner), tuple(fields.owner)


@functools.cache
def _tripwire_type() -> type[Tripwire]:
    """Sees what `_lazy_clone` and then a write do to a storage that nobody else has."""
    tensor, fields = _scratch(3)
    storage = tensor.untyped_storage()

    def state() -> tuple[int, int, bool, bool]:
        return fields.data, fields.nbytes, fields.data in fields.owner, fields.checks_writes

    start, before, materializer = storage.data_ptr(), state(), fields.materializer
    torch._lazy_clone(tensor)
    armed, has_materializer = state(), not materializer and fields.materializer
    storage.data_ptr()
    is_as_expected = before == state() == (start, 3, True, False) and fields.uses == 2
    if not is_as_expected or armed != (start, 3, False, True):
        return Tripwire
    return _Materializer if has_materializer else _CopyOnWrite


def tripwire(storage: UntypedStorage) -> Tripwire:
    """Not armed yet, even if the storage was a lazy clone."""
    wire = _tripwire_type()(storage)
    if wire.is_armed:
        wire.remove(storage)
    return wire


def is_allocated_by_torch(storage: UntypedStorage) -> bool:
    """As opposed to mapped, shared or borrowed. Ask while no wire is armed."""
    return _tripwire_type() is not Tripwire and (fields := _fields(storage)).data in fields.owner


def is_borrowed(storage: UntypedStorage) -> bool:
    """Whether the memory may be another library's, as after `from_numpy` or `frombuffer`."""
    if _tripwire_type() is Tripwire:
        return True
    example = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    return not set(_fields(storage).owner).isdisjoint(_fields(example.untyped_storage()).owner)
