"""Loads the native module, and says which of its instruction sets can run."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from ...config import INSTRUCTION_SETS
from ..interface import BaseKernel, Device, Refusal
from .provider import NativeProvider


@functools.cache
def module() -> Any:
    """csrc/runtime/module.cpp. Loaded after torch, so that both use torch's OpenMP threads."""
    return importlib.import_module("._native", __package__)


@functools.cache
def targets() -> dict[str, Any]:
    return dict(module().targets())


def fastest() -> Any:
    return next(iter(targets().values()))


@contextlib.contextmanager
def packed() -> Iterator[None]:
    """Marks this thread's calls as cut from a packed batch: see `Call` in csrc/runtime."""
    before = module().set_packed(True)
    try:
        yield
    finally:
        module().set_packed(before)


def describe_cpu(isa_cap: str | None) -> Device:
    try:
        return Device("cpu", instruction_sets=tuple(targets()), isa_cap=isa_cap)
    except ImportError as error:
        return Device("cpu", isa_cap=isa_cap, native_error=str(error))


@functools.cache
def provider_for(isa: str) -> NativeProvider:
    return NativeProvider(targets()[isa])


class NativeKernel(BaseKernel):
    """A kernel that is a step of a native program, and can share one with its neighbours."""

    isa: str

    @property
    def provider(self) -> NativeProvider:
        return provider_for(self.isa)

    def is_supported(self, device: Device) -> Refusal | None:
        if device.native_error is not None:
            return Refusal(f"the native module did not load: {device.native_error}")
        if self.isa not in device.instruction_sets:
            return Refusal(f"this CPU lacks {self.isa}")
        if device.isa_cap and INSTRUCTION_SETS.index(self.isa) < INSTRUCTION_SETS.index(
            device.isa_cap
        ):
            return Refusal(f"QCOMPILE_ISA caps the instruction set at {device.isa_cap}")
        return None
