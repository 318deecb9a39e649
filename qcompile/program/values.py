"""Values, which are blocks of memory, and the views through which steps read and write them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch

from .sizes import Size, product

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32)
NUMBERS = (*FLOATS, *INTEGERS, torch.bool)
MOST_DIMENSIONS = 6

Role = Literal["input", "weight", "constant", "output", "scratch"]
"""The caller gives the first three. A weight is a tensor of the model's, and a constant is made
from weights, such as a packed matrix. The program allocates the last two."""


class ProgramError(ValueError):
    """A program is malformed, or does not fit the tensors that it is given."""


@dataclass(frozen=True, slots=True)
class Value:
    role: Role
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    path: str = ""
    """Where the model holds a weight, or the weight that a constant is made from."""

    @property
    def extent(self) -> Size:
        return extent(self.shape, self.strides)


@dataclass(frozen=True, slots=True)
class View:
    """As `as_strided` of a value. The first dimension counts rows, which a step keeps apart."""

    value: int
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    def permuted(self, order: Sequence[int]) -> "View":
        """Takes these dimensions, in this order. Any other is left at its first index."""
        shape, strides = (tuple(x[dim] for dim in order) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def narrowed(self, dim: int, start: Size, length: Size) -> "View":
        shape = (*self.shape[:dim], length, *self.shape[dim:][1:])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[dim])

    def with_dimension(self, dim: int, size: Size = 1, stride: Size = 0) -> "View":
        shape = (*self.shape[:dim], size, *self.shape[dim:])
        return replace(
            self, shape=shape, strides=(*self.strides[:dim], stride, *self.strides[dim:])
        )

    def split(self, dim: int, outer: Size, inner: Size) -> "View":
        return self.narrowed(dim, 0, inner).with_dimension(dim, outer, inner * self.strides[dim])

    def expanded(self, shape: Sequence[Size]) -> "View":
        """Broadcasts as torch does."""
        missing = len(shape) - self.rank
        pairs = list(zip(self.shape, shape[missing:], self.strides, strict=False))
        if missing < 0 or any(own not in (1, wanted) for own, wanted, _ in pairs):
            raise ProgramError(f"{list(self.shape)} does not broadcast to {list(shape)}")
        strides = [0 if own == 1 else stride for own, _, stride in pairs]
        return replace(self, shape=tuple(shape), strides=(*[0] * missing, *strides))

    def merged(self, first: int, end: int) -> "View | None":
        """With the dimensions from `first` up to `end` as one, if their strides allow it."""
        size: Size = 1
        stride: Size = 1
        for dim in reversed(range(first, end)):
            if size == 1:
                stride = self.strides[dim]
            elif self.shape[dim] != 1 and self.strides[dim] != size * stride:
                return None
            size = size * self.shape[dim]
        rest = self.permuted([*range(first), *range(end, self.rank)])
        return rest.with_dimension(first, size, stride)

    def is_dense_from(self, dim: int) -> bool:
        """Whether the dimensions from `dim` on are contiguous."""
        flat = self.merged(dim % max(self.rank, 1), self.rank)
        return flat is not None and 1 in (flat.shape[-1], flat.strides[-1])


Table = Annotated[View, "table"]
"""A view that any row of a step may read any part of, such as a weight."""

Result = Annotated[View, "result"]
"""A view that a step writes."""

Wanted = View | None
"""Marks the rows that a step must compute. What its results hold in the others is undefined."""


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def extent(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The distance from the first element to past the last, if no size is zero."""
    total: Size = 1
    for size, stride in zip(shape, strides, strict=True):
        total = total + (size - 1) * stride
    return total


def expect(
    name: str, view: View | None, shape: Sequence[Size | None],
    dtypes: Sequence[torch.dtype] = FLOATS, dense_from: int | None = -1,
) -> None:  # fmt: skip
    """Native code trusts these checks. None stands for any size, and an absent view passes."""
    if view is None:
        return
    pairs = zip(view.shape, shape, strict=False)
    if (
        view.rank != len(shape)
        or view.dtype not in dtypes
        or any(b not in (a, None) for a, b in pairs)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ProgramError(
            f"{name} must be {' or '.join(map(str, dtypes))} [{wanted}], "
            f"got {view.dtype} {list(view.shape)}"
        )
    if dense_from is not None and not view.is_dense_from(dense_from):
        raise ProgramError(f"{name} must be contiguous from {dense_from} on, got {view.strides}")


def require(holds: object, message: str) -> None:
    if not holds:
        raise ProgramError(message)
