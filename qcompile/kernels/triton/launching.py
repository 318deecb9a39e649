"""Starts a program. Its tiles follow from sizes alone, so no call ever times a kernel."""

import functools
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor


def launch(
    program: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 3
) -> None:
    """The first argument is a tensor."""
    if math.prod(grid):
        # AMD's GPUs have 64 KB of shared memory, which holds two stages of loads.
        stages = min(stages, 2) if torch.version.hip else stages
        with torch.cuda.device_of(arguments[0]):
            own = (_as_constants(x) if hasattr(x, "_fields") else x for x in arguments)
            program[grid](*own, num_warps=warps, num_stages=stages)


@functools.lru_cache(1024, typed=True)
def _as_constants(settings: Any) -> Any:
    """A program takes a named tuple's fields as sizes only if each of them is a constant."""
    return settings._make(map(tl.constexpr, settings))


def dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [x if x is None else x.contiguous() for x in tensors]
