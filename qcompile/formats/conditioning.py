"""Rewrites a weight so that rounding it, and its input, loses less.

Rounding errs in proportion to a whole row and a whole token. That drowns the rest where one
direction dominates the rows, or where a large input channel meets a small column. So

    along = x @ directions.T
    x @ weight.T = ((x - along @ directions) * balance) @ remainder.T + along @ loadings.T

and only the first product is rounded. All of it is chosen from the weight alone.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_DIRECTIONS = 4

_SAMPLE_ROWS = 128
_DOMINANT_SHARE = 0.15
"""Of the rows' energy. Trained layers have about 0.02, and Pythia's output layer has 0.9."""

_EXTREME_SPREAD = 2.0
"""From here on the columns' sizes tell those of the input's channels, as with raw table data."""

_LEAST_BALANCE = 1 / 8
"""Short of that spread. A row outside the sample may be large where the others are small."""

_LEAST_REGULARITY = 1 / 2
"""It is only a hint. Where it misleads, a column's squared size grows at most 4 times."""


class Conditioning(NamedTuple):
    balance: Tensor
    """bfloat16 [in_features]."""
    directions: Tensor
    """bfloat16 [count, in_features], about orthonormal. The count may be zero."""
    loadings: Tensor
    """float32 [out_features, count]."""

    def split(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What is left of an input to be rounded, and its part along each direction."""
        along = _along(x := x.float(), self.directions)
        return _add(x, along, -self.directions) * self.balance, along

    def complete(self, product: Tensor, along: list[Tensor]) -> Tensor:
        return _add(product, along, self.loadings.T)

    def restore(self, remainder: Tensor) -> Tensor:
        """The weight that a remainder stands for."""
        rows = remainder * self.balance
        along = [
            loading[:, None] - part
            for loading, part in zip(self.loadings.T, _along(rows, self.directions), strict=True)
        ]
        return _add(rows, along, self.directions)

    def remainder(self, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        """In float32."""
        rest = _add(weight[rows].float(), self.loadings[rows].split(1, 1), -self.directions)
        return rest * _reciprocal(self.balance.float())


# No matrix product is used, whose bits would depend on the batch and on the thread count.
def _along(x: Tensor, directions: Tensor) -> list[Tensor]:
    return [(x * direction).sum(-1, keepdim=True) for direction in directions.float()]


def _add(x: Tensor, along: Sequence[Tensor], directions: Tensor) -> Tensor:
    for part, direction in zip(along, directions.float(), strict=False):
        x = x + part * direction
    return x


def _reciprocal(x: Tensor) -> Tensor:
    return torch.where(x > 0, x.reciprocal(), 0)


def row_blocks(out_features: int, in_features: int) -> Iterator[slice]:
    """Runs of a multiple of 16 rows whose float32 values stay in the cache."""
    rows = max(2**18 // in_features // 16, 1) * 16
    return (slice(first, min(first + rows, out_features)) for first in range(0, out_features, rows))


def choose_conditioning(weight: Tensor, rounds_finely: bool) -> Conditioning | None:
    """None for a weight that rounds well as it is. A few rows decide that.

    Only where the weight is rounded as finely as the input does a slight balance pay. The choices
    are made in float64 and kept in bfloat16, so the order of a sum does not change them.
    """
    weight = weight.detach()
    sample = weight[:: len(weight) // _SAMPLE_ROWS | 1].to("cpu", torch.float64, copy=True)
    directions, rows = _dominant_directions(_make_unit_rows(sample))
    sizes, regularity = _column_statistics(rows)
    # Training shrinks the column of a large input channel, but a large column says little.
    balance = torch.minimum(sizes, sizes.sqrt())
    if rounds_finely and len(rows) >= _SAMPLE_ROWS // 2:
        balance *= regularity.clamp_min(_LEAST_REGULARITY)
    balance.clamp_max_(1)
    # One for equal columns, and the more the further some fall short. NaN if all are zero.
    unevenness = float(balance.pow(-4).mean())
    is_uneven = unevenness > _least_unevenness(len(weight), weight.shape[1], rounds_finely)
    if not is_uneven and not len(directions):
        return None
    ones = torch.ones(weight.shape[1], dtype=torch.bfloat16, device=weight.device)
    chosen = Conditioning(ones, directions.to(weight.device), _loadings(weight, directions))
    if not is_uneven:
        return chosen
    if sizes.pow(-2).mean().sqrt() > _EXTREME_SPREAD:
        balance = _column_sizes(weight, chosen)
        # A few rows, such as those that training has emptied, must not make a column large.
        agreed = balance * regularity.clamp_min(_LEAST_REGULARITY).square()
        balance = balance.minimum(agreed.clamp_min(balance.median()))
    else:
        balance = balance.clamp_min(_LEAST_BALANCE)
    return chosen._replace(balance=(balance / balance.max().clamp_min(1e-300)).to(ones))


def _column_statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's size and regularity, both one for a typical column. Overwrites the rows.

    A column is irregular if its energy lies in few rows, or in their mean. Whatever its size, it
    then tends to meet a large input channel, which few outputs read, or all of them as a bias.
    """
    means, magnitudes, energies = rows.mean(0), rows.abs_().mean(0), rows.square_().mean(0)
    regularity = magnitudes / energies.sqrt() * (1 - means.square() / energies)
    regularity /= regularity.nanmedian()
    return (energies / energies.mean()).sqrt(), regularity.nan_to_num(1, 1)


def _least_unevenness(out_features: int, in_features: int, rounds_finely: bool) -> float:
    """From where a balance is worth its time. A sample of equal columns has about 1.16.

    A balanced layer cannot share its rounded input with others, which costs a small layer most.
    """
    return min(1.2 + 2**14 / (out_features * in_features), 4) if rounds_finely else 4


def _make_unit_rows(rows: Tensor, least: float = 1e-300) -> Tensor:
    """Each output channel has a scale of its own, so each counts alike. Broken rows do not."""
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    rows.mul_(norms.clamp_min(least).reciprocal())
    return rows if math.isfinite(norms.sum()) else rows.nan_to_num_(0)


def _dominant_directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Takes unit rows, and also returns what is left of them."""
    directions, rest = rows[:0], rows
    most = min(MOST_DIRECTIONS, min(rows.shape) // 8)
    while len(directions) < most and (top := _dominant_direction(rest)) is not None:
        directions = torch.cat([directions, top.bfloat16().double()[None]])
        # What is left of a row that had nothing else is rounding error, and must stay small.
        rest = _make_unit_rows(rows - rows @ _duals(directions).T @ directions, 1e-6)
    return directions.bfloat16(), rest


def _dominant_direction(rows: Tensor) -> Tensor | None:
    """Two cheap bounds rule out nearly every layer before the eigenvalues are needed."""
    # The mean squared cosine between rows is the sum of the squares of all directions' shares.
    likeness = torch.linalg.vecdot(rows[1::2], rows[:-1:2]).square().mean()
    if likeness < _DOMINANT_SHARE**2 / 2 + 1 / rows.shape[1]:
        return None
    cosines = rows @ rows.T
    if cosines.norm() <= (least := _DOMINANT_SHARE * cosines.trace()):
        return None
    energies, mixes = torch.linalg.eigh(cosines)
    if energies[-1] <= least:
        return None
    top: Tensor = F.normalize(mixes[:, -1] @ rows, dim=0)
    return top * top[top.abs().argmax()].sign()


def _duals(directions: Tensor) -> Tensor:
    """A row's product with each is how much of that direction it holds."""
    directions = directions.double()
    duals: Tensor = torch.linalg.solve(directions @ directions.T, directions)
    return duals


def _loadings(weight: Tensor, directions: Tensor) -> Tensor:
    loadings = weight.new_empty(len(weight), len(directions), dtype=torch.float32)
    if len(directions):
        duals = _duals(directions).to(loadings)
        for rows in row_blocks(*weight.shape):
            loadings[rows] = torch.cat(_along(weight[rows].contiguous(), duals), 1)
    return loadings


def _column_sizes(weight: Tensor, unbalanced: Conditioning) -> Tensor:
    """Over all rows. Rows and columns distort each other's sizes, so they are evened in turns."""
    sizes = torch.ones(weight.shape[1], dtype=torch.float64, device="cpu")
    for _ in range(3):
        squares, inverse = torch.zeros_like(sizes), _reciprocal(sizes)
        for rows in row_blocks(*weight.shape):
            block = unbalanced.remainder(weight, rows).cpu() * inverse
            squares += _make_unit_rows(block).square_().sum(0)
        sizes *= squares.sqrt()
    return sizes
