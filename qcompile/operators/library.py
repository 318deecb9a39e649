"""What all operators share: registration, checks of arguments, and the choice of a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..config import Config
from ..kernels.interface import FLOATS, Kernel
from ..kernels.quantized import PackedKernel
from ..kernels.registry import all_kernels, describe
from ..kernels.selection import select
from ..passes.sites import Site

# Not `custom_op`, whose first call imports Dynamo and whose every call costs twice as much.
LIBRARY = torch.library.Library("qcompile", "DEF")


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Defines an operator for every device. `fake` gives its results' shapes."""

    def register(function: Callable[..., Any]) -> None:
        name = LIBRARY.define(schema)
        LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"qcompile::{name}", fake, lib=LIBRARY)

    return register


def expect(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | None],
    device: torch.device,
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    """Native code trusts these checks. None stands for any size."""
    found = tensor.shape
    fits = len(found) == len(shape) and all(
        wanted is None or size == wanted for size, wanted in zip(found, shape, strict=True)
    )
    if not fits or tensor.dtype not in dtypes or tensor.device != device:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be {' or '.join(map(str, dtypes))} [{wanted}] on {device}, "
            f"got {tensor.dtype} {list(found)} on {tensor.device}"
        )


@functools.lru_cache(1024)
def kernel_for(site: Site, device: torch.device, **options: str) -> Kernel | None:
    """The best kernel that needs no constant of its own. The `kernels` options have no say."""
    config = Config(**options, kernels=(), disabled_kernels=()).for_device(device.type)
    kernels = [k for k in all_kernels() if k.kind == "attention" or isinstance(k, PackedKernel)]
    if (kernel := select(site, config, describe(device, config.isa), kernels).kernel) is not None:
        kernel.load()
    return kernel
