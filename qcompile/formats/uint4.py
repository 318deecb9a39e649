"""4-bit codes with zero points: `weight_dtype="int4"`, and most GPTQ and AWQ checkpoints.

A *nested* format is also an int8 one, as in QServe (Lin et al., 2024). Each row has a unit, a power
of two, of which its scales are whole multiples. In units, each `(code - zero) * scale` fits in
int8. So a product can widen the codes once for many tokens, and scale its sums only at the end.
"""

import torch
from torch import Tensor

from .affine import Affine
from .format import Format, Quantized
from .int8 import LARGEST, rounded_tokens

_LARGEST_CODE = 15
_LEAST_UNIT = 2.0**-120
"""A kernel may count in eighths of a unit, and needs their reciprocal."""

_MOST_NESTED_CHANNELS = 2**16
"""With more, a sum in those finer units could overflow int32."""


class Uint4(Affine):
    name = "uint4"
    label = "w4{}"
    weight_dtype = "int4"
    output_layer_dtype = "int8"
    bits = 4
    can_nest = True

    def choose_format(self, group_size: int | None, in_features: int) -> Format:
        # Narrow layers have few channels to average their errors over, and few bytes to save.
        by_shape = 32 if in_features < 768 else 64
        nested = in_features <= _MOST_NESTED_CHANNELS
        # bfloat16 scales cannot underflow, and the codes are rounded to the scale as it is stored.
        return Format(self, group_size or by_shape, torch.bfloat16, "rotated", True, nested)

    def grid(
        self, low: Tensor, high: Tensor, format: Format, share: float = 1
    ) -> tuple[Tensor, Tensor]:
        if not format.nested:
            return super().grid(low, high, format, share)
        low, high = low.clamp_max(0), high.clamp_min(0)
        least = (torch.maximum(-low, high).amax(1, keepdim=True) / LARGEST).clamp_min(_LEAST_UNIT)
        units = _power_of_two_below(least) * 2
        low, high = low / units, high / units
        steps = ((high - low) * (share / _LARGEST_CODE)).ceil().clamp(1, _LARGEST_CODE)
        reach = (LARGEST / steps).floor().clamp_max(_LARGEST_CODE)
        zeros = ((_LARGEST_CODE - (low + high) / steps) / 2).round()
        return steps * units, zeros.clamp(_LARGEST_CODE - reach, reach)

    def round_input(self, x: Tensor, weight: Quantized, activation_scheme: str) -> Tensor:
        if weight.format.nested:
            return rounded_tokens(x, activation_scheme)
        return super().round_input(x, weight, activation_scheme)

    def why_malformed(self, weight: Quantized) -> str | None:
        if not weight.format.nested:
            return None
        if weight.in_features > _MOST_NESTED_CHANNELS:
            return f"a nested format allows {_MOST_NESTED_CHANNELS} inputs"
        assert weight.zeros is not None
        scales, zeros = weight.scales.float(), weight.zeros.float()
        # The kernels find the unit in this way.
        units = _power_of_two_below(scales.amax(1, keepdim=True)) / 8
        reach = scales * zeros.maximum(_LARGEST_CODE - zeros)
        units = units.where(reach.amax(1, keepdim=True) <= LARGEST * units, 2 * units)
        is_broken = (scales % units > 0) | (scales < _LEAST_UNIT)
        return "a row's scales are no whole numbers of one unit" if is_broken.any() else None


def _power_of_two_below(x: Tensor) -> Tensor:
    """The largest that is no more than a positive float32. A NaN stays."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32) + (x - x)
