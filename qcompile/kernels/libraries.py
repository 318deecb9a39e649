"""The optional libraries of the providers. Versions come from metadata, as an import may crash."""

import contextlib
import functools
import importlib
import importlib.metadata
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from .interface import Device, MissingLibrary, Refusal

LIBRARIES = ("torch", "triton", "torch_xla", "jax", "intel_extension_for_pytorch")


_OTHER_NAMES = {
    "triton": ("triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "triton-windows")
}
"""Torch's ROCm and nightly builds bring Triton under these, and Windows has a port."""


@functools.cache
def version_of(package: str) -> str | None:
    for name in (package, *_OTHER_NAMES.get(package, ())):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def installed() -> dict[str, str]:
    return {name: version for name in LIBRARIES if (version := version_of(name)) is not None}


def _missing(reason: str) -> Refusal:
    return Refusal(MissingLibrary(reason))


def refuse_library(device: Device, name: str, least: str, extra: str) -> Refusal | None:
    found, remedy = device.libraries.get(name), f"install qcompile's [{extra}] extra"
    if found is None:
        return _missing(f"needs {name} {least} or later; {remedy}")
    if TorchVersion(found) < least:
        return _missing(f"needs {name} {least} or later, got {found}; {remedy}")
    return None


def refuse_extension(device: Device, name: str, extra: str) -> Refusal | None:
    """For a library that is built against one minor release of torch."""
    if (refusal := refuse_library(device, name, "2.8", extra)) is not None:
        return refusal
    own, found = (".".join(device.libraries[key].split(".")[:2]) for key in (name, "torch"))
    if own != found:
        return _missing(f"{name} {own} needs torch {own}, got {found}; install torch=={own}.*")
    return None


def load_operator(module: str, name: str) -> Callable[..., Any]:
    """An operator in `torch.ops`, such as `xla.quantized_matmul`, that a module registers."""
    importlib.import_module(module)
    try:
        return operator.attrgetter(name)(torch.ops)  # type: ignore[no-any-return]
    except AttributeError:
        library = module.partition(".")[0]
        raise ImportError(
            f"{library} {version_of(library)} has no operator {name}; install {library}==2.8.*"
        ) from None
