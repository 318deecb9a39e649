"""Each device's kernels, in order of preference."""

import functools
import sys
from dataclasses import replace
from typing import Any

import torch

from ..config import Config
from ..formats.format import Layout
from ..passes.graph.sites import AttentionSite, LinearSite, Site
from ..program.provider import REFERENCE, Provider
from . import aten, cpu, ipex, libraries, metal, onednn, triton, unpacked, xla
from .cpu.native import describe_cpu
from .interface import AttentionKernel, BaseKernel, Device, Kernel
from .quantized import PackedKernel
from .selection import select


def built_in_kernels() -> list[BaseKernel]:
    return [
        *cpu.KERNELS,
        *aten.kernels(),
        *onednn.KERNELS,
        *ipex.KERNELS,
        *triton.KERNELS,
        *metal.KERNELS,
        *xla.KERNELS,
        *unpacked.KERNELS,
    ]


_KERNELS = built_in_kernels()
_REQUIRED = ("name", "is_supported", "can_implement", "prepare", "__call__")


class _Adopted(Kernel):
    """Gives an object that is not a `Kernel` the defaults of one."""

    def __init__(self, kernel: Any) -> None:
        self._call = kernel
        names = (*BaseKernel.__annotations__, *Kernel.__annotations__, *_REQUIRED)
        vars(self).update({name: getattr(kernel, name) for name in names if hasattr(kernel, name)})

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)


def register_kernel(kernel: Any) -> None:
    """Puts a linear kernel first in its device's list, for graphs compiled from now on.

    It replaces a registered kernel of the same name.
    """
    if isinstance(kernel, type):
        raise TypeError(f"register_kernel takes an instance: call {kernel.__name__}() first")
    if missing := [name for name in _REQUIRED if not hasattr(kernel, name)]:
        raise TypeError(f"a kernel needs {', '.join(missing)}; subclass qcompile.Kernel")
    added = kernel if isinstance(kernel, Kernel) else _Adopted(kernel)
    if added.kind != "linear":
        raise ValueError(f'only kernels of kind "linear" can be registered, got "{added.kind}"')
    _KERNELS[:] = [added, *(other for other in _KERNELS if other.name != added.name)]


def all_kernels() -> list[BaseKernel]:
    return list(_KERNELS)


def describe(device: torch.device, isa_cap: str | None) -> Device:
    found = describe_cpu(isa_cap) if device.type == "cpu" else Device(device.type)
    if device.type == "cuda" and torch.cuda.is_available() and torch.version.hip:
        target = torch.cuda.get_device_properties(device).gcnArchName
        found = replace(found, name=target.partition(":")[0])
    elif device.type == "cuda" and torch.cuda.is_available():
        found = replace(found, capability=torch.cuda.get_device_capability(device))
    if device.type == "xpu" and torch.xpu.is_available():
        found = replace(found, name=torch.xpu.get_device_name(device))
    # Importing torch_xla changes Dynamo's settings, and whoever has its tensors has done so.
    if device.type == "xla" and "torch_xla.core.xla_model" in sys.modules:
        found = replace(found, name=sys.modules["torch_xla.core.xla_model"].xla_device_kind())
    return replace(found, libraries=libraries.installed())


def provider_for(device: torch.device) -> Provider:
    """What runs a program that comes without kernels of its own."""
    kernel = kernel_for(AttentionSite(64, 64), device, attention_dtype="float")
    return (kernel and kernel.provider) or REFERENCE


def packed_kernel(
    layout: Layout, activation_scheme: str, device: torch.device
) -> PackedKernel | None:
    format, out_features, in_features = layout
    site = LinearSite(in_features, out_features, format=str(format), stored=True)
    kernel = kernel_for(site, device, activation_scheme=activation_scheme)
    return kernel if isinstance(kernel, PackedKernel) else None


@functools.lru_cache(1024)
def kernel_for(site: Site, device: torch.device, **options: str) -> BaseKernel | None:
    """The best kernel that needs no constant of its own. The `kernels` options have no say."""
    config = Config(**options, kernels=(), disabled_kernels=()).for_device(device.type)
    kernels = [k for k in all_kernels() if isinstance(k, AttentionKernel | PackedKernel)]
    if (kernel := select(site, config, describe(device, config.isa), kernels).kernel) is not None:
        kernel.load()
    return kernel
