"""Rounding a weight to the nearest values of a format, and reading the values back."""

import torch
from torch import Tensor

from .conditioning import Conditioning, choose_conditioning
from .format import FACTOR_WIDTH, Format, Quantized
from .groups import in_groups
from .rotation import rotate_back


def conditioning_for(weight: Tensor, format: Format) -> Conditioning | None:
    if not format.conditioned:
        return None
    return choose_conditioning(weight, format.code_type.rounds_finely)


def quantize(weight: Tensor, format: Format) -> Quantized:
    """Rounds a float weight of [out_features, in_features] to nearest."""
    conditioning = conditioning_for(weight, format)
    remainder = weight if conditioning is None else conditioning.remainder(weight)
    return format.code_type.round_rows(remainder, format)._replace(conditioning=conditioning)


def code_values(weight: Quantized) -> Tensor:
    """`(codes - zeros) * scales - minimums` in float32, in the columns of the codes."""
    code_type, width = weight.format.code_type, weight.format.group_width(weight.in_features)
    values, scales = in_groups(code_type.levels(weight.codes), width), weight.scales
    if weight.zeros is not None:
        values = values - weight.zeros[..., None]
    if weight.factors is not None:
        spans = torch.arange(scales.shape[1], device=scales.device) * width // FACTOR_WIDTH
        factors = weight.factors.unflatten(1, (-1, code_type.factor_count))[:, spans]
        scales = scales * factors[..., 0]
    values = values * scales[..., None]
    if weight.minimums is not None:
        values = values - (weight.minimums * factors[..., 1])[..., None]
    return values.flatten(1)[:, : weight.codes.shape[1]]


def dequantize(weight: Quantized) -> Tensor:
    """The float32 matrix of [out_features, in_features]."""
    values = code_values(weight)
    values = (rotate_back(values) if weight.format.rotated else values)[:, : weight.in_features]
    if weight.conditioning is not None:
        return weight.conditioning.restore(values)
    return values if weight.order is None else values[:, weight.order.argsort()]
