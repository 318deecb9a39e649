"""What all operators share: registration, and checks of arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.interface import FLOATS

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
