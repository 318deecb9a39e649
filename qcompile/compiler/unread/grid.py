"""Sees a value's memory as one row for each token, and tells which rows a view touches.

The arguments here rest on two facts that are checked of every program: no stride or offset is
negative, and no view passes the end of its value. So if a view has one piece for each row, a row
apart, then its last piece lies within the last row, and each other piece within its own.
"""

from dataclasses import replace
from typing import NamedTuple

from ...program.sizes import Size, divide, floor_divide, product
from ...program.values import Value, View, extent


class Grid(NamedTuple):
    """Cuts any value into `sequences * tokens` rows of equal width."""

    sequences: Size
    tokens: Size

    @classmethod
    def of_heads(cls, view: View) -> "Grid":
        return cls(view.shape[0], view.shape[2])

    @property
    def rows(self) -> Size:
        return self.sequences * self.tokens

    def width(self, value: Value) -> Size | None:
        return divide(value.extent, self.rows)

    def by_token(self, view: View) -> View | None:
        """The same elements in the same order, as [sequences, tokens, ...]."""
        by_sequence = _with_size(view, 0, self.sequences)
        return by_sequence and _with_size(by_sequence, 1, self.tokens)

    def follows_rows(self, view: View, value: Value) -> bool:
        """Whether each token's share of the view lies in that token's row."""
        shares, width = self.by_token(view), self.width(value)
        if shares is None or width is None:
            return False
        steps = zip(self, shares.strides, (self.tokens * width, width), strict=False)
        return all(count == 1 or found == wanted for count, found, wanted in steps)

    def span(self, view: View, value: Value) -> tuple[Size, Size] | None:
        """The first token that the view touches in each sequence, and the one after its last."""
        if not isinstance(width := self.width(value), int):
            return None
        dims = list(zip(view.shape, view.strides, strict=True))
        if self.sequences != 1:
            if (across := (self.sequences, self.tokens * width)) not in dims:
                return None
            dims.remove(across)
        reach = extent([size for size, _ in dims], [stride for _, stride in dims])
        first, last = (floor_divide(x, width) for x in (view.offset, view.offset + reach - 1))
        return None if first is None or last is None else (first, last + 1)

    def row_strides(self, view: View, value: Value) -> View | None:
        """The view with strides that count rows, if it runs over each row once."""
        if (width := self.width(value)) is None:
            return None
        known = {
            (self.sequences, self.tokens * width): self.tokens,
            (self.tokens, width): 1,
            (self.rows, width): 1,
        }
        dims = zip(view.shape, view.strides, strict=True)
        strides = tuple(0 if size == 1 else known.get((size, stride), 0) for size, stride in dims)
        count = product(n for n, stride in zip(view.shape, strides, strict=True) if stride != 0)
        is_whole = count == self.rows == extent(view.shape, strides)
        return replace(view, strides=strides, offset=0) if is_whole else None


def tokens_first(heads: View) -> View:
    """From [sequences, heads, tokens, size] to [sequences, tokens, heads, size]."""
    return heads.permuted([0, 2, 1, 3])


def varies_along(view: View, dim: int) -> bool:
    return view.shape[dim] != 1 and view.strides[dim] != 0


def once_along(view: View, dim: int) -> View:
    return view if varies_along(view, dim) else view.narrowed(dim, 0, 1)


def distinct_rows(mask: View) -> View | None:
    """An attention's mask as [sequences, rows, keys], without the rows that only repeat others."""
    return once_along(once_along(mask, 1), 2).merged(1, 3)


def _with_size(view: View, dim: int, size: Size) -> View | None:
    """Merges and splits the dimensions from `dim` on, so that the first of them has this size."""
    for end in range(dim, view.rank + 1):
        if (inner := divide(product(view.shape[dim:end]), size)) is not None:
            merged = view.merged(dim, end)
            return merged and merged.split(dim, size, inner)
    return None
