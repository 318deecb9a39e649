"""Unsigned codes whose groups each have a scale and a zero point."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .format import CodeType, Format


class Affine(CodeType):
    dtype = torch.uint8
    has_zeros = True

    def grid(
        self, low: Tensor, high: Tensor, format: Format, share: float = 1
    ) -> tuple[Tensor, Tensor]:
        """Scales and zero points, as floats, whose codes cover a share of each group's range.

        All four tensors are [rows, groups, 1].
        """
        largest, scale_dtype = 2**self.bits - 1, format.scale_dtype
        low, high = low.clamp_max(0) * share, high.clamp_min(0) * share
        scales = (high / largest - low / largest).clamp_min(torch.finfo(scale_dtype).tiny)
        scales = scales.to(scale_dtype).float()
        return scales, (-low / scales).round().clamp(0, largest)

    def nearest_codes(self, values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """As floats."""
        return (values / scales).round_().add_(zeros).clamp_(0, 2**self.bits - 1)

    def best_grid(
        self, groups: Tensor, format: Format, shares: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """Clipping a group's extremes a little makes the step finer for all its other values."""
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        grids = [self.grid(low, high, format, share) for share in shares]
        if len(grids) == 1:
            return grids[0]
        # In steps of the first grid, so that no square overflows.
        errors = [
            self.nearest_codes(groups, scales, zeros)
            .sub_(zeros)
            .mul_(scales)
            .sub_(groups)
            .div_(grids[0][0])
            .square_()
            .sum(-1)
            for scales, zeros in grids
        ]
        best = torch.stack(errors, -1).argmin(-1, keepdim=True)
        scales, zeros = (torch.cat(part, -1).gather(-1, best) for part in zip(*grids, strict=True))
        return scales, zeros

    def round_groups(self, groups: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
        # A nested scale is a whole number of units, and the one below gets a try too.
        scales, zeros = self.best_grid(groups, format, (0.97, 0.88) if format.nested else (1,))
        codes = self.nearest_codes(groups, scales, zeros)
        return codes.to(self.dtype), scales, zeros.to(self.dtype)
