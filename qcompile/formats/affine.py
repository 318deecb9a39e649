"""Unsigned codes whose groups each have a scale and a zero point."""

import torch
from torch import Tensor

from .format import CodeType, Format


class Affine(CodeType):
    dtype = torch.uint8
    has_zeros = True

    def grid(self, low: Tensor, high: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The scales and zero points, as floats, whose codes reach from `low` to `high`."""
        largest = 2**self.bits - 1
        low, high = low.clamp_max(0), high.clamp_min(0)
        scales = (high / largest - low / largest).clamp_min(torch.finfo(scale_dtype).tiny)
        scales = scales.to(scale_dtype).float()
        return scales, (-low / scales).round().clamp(0, largest)

    def nearest_codes(self, values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """As floats."""
        return (values / scales).round_().add_(zeros).clamp_(0, 2**self.bits - 1)

    def round_groups(self, groups: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales, zeros = self.grid(low, high, format.scale_dtype)
        codes = self.nearest_codes(groups, scales, zeros)
        return codes.to(self.dtype), scales, zeros.to(self.dtype)
