"""Rounding a weight to the nearest values of a format, and reading the values back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import int8
from .conditioning import Conditioning, choose_conditioning
from .format import Format, Quantized
from .rotation import block_size, pad, rotate, rotate_back

FP8_LARGEST = 448.0


def in_groups(x: Tensor, width: int) -> Tensor:
    """Splits the last dimension, filling the last group with zeros."""
    missing = -x.shape[-1] % width
    return torch.unflatten(F.pad(x, (0, missing)) if missing else x, -1, (-1, width))


def to_code_basis(weight: Tensor, format: Format) -> Tensor:
    """The float32 values that the codes stand for."""
    if format.ordered:
        raise ValueError(f"only a checkpoint can give the order of channels for {format}")
    if not format.rotated:
        return pad(weight.float())
    rotated = rotate(weight)
    return rotated / block_size(rotated.shape[-1])


def integer_grid(low: Tensor, high: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The scales and zero points, as floats, whose codes reach from `low` to `high`."""
    largest = 2**format.bits - 1
    low, high = low.clamp_max(0), high.clamp_min(0)
    scales = (high / largest - low / largest).clamp_min(torch.finfo(format.scale_dtype).tiny)
    scales = scales.to(format.scale_dtype).float()
    return scales, (-low / scales).round().clamp(0, largest)


def integer_codes(values: Tensor, scales: Tensor, zeros: Tensor, format: Format) -> Tensor:
    """As floats."""
    return (values / scales).round_().add_(zeros).clamp_(0, 2**format.bits - 1)


def fp8_codes(values: Tensor) -> tuple[Tensor, Tensor]:
    """With one scale along the last dimension."""
    scales = int8.step_for(values, FP8_LARGEST)
    exact = (values * scales.reciprocal()).clamp(-FP8_LARGEST, FP8_LARGEST)
    return exact.to(torch.float8_e4m3fn), scales


def conditioning_for(weight: Tensor, format: Format) -> Conditioning | None:
    return choose_conditioning(weight, format.codes == "int8") if format.conditioned else None


def quantize(weight: Tensor, format: Format) -> Quantized:
    """Rounds a float weight of [out_features, in_features] to nearest."""
    conditioning = conditioning_for(weight, format)
    remainder = weight if conditioning is None else conditioning.remainder(weight)
    return round_rows(remainder, format)._replace(conditioning=conditioning)


def round_rows(weight: Tensor, format: Format) -> Quantized:
    """Each row on its own, with no conditioning."""
    in_features = weight.shape[1]
    if format.codes == "int8":
        codes, scales = int8.quantize(weight)
        return Quantized(format, in_features, codes, scales[:, None])
    values = to_code_basis(weight, format)
    groups, zeros = in_groups(values, format.group_width(in_features)), None
    if format.has_zeros:
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales, zeros = integer_grid(low, high, format)
        codes = integer_codes(groups, scales, zeros, format).to(torch.uint8)
        zeros = zeros.squeeze(-1).to(torch.uint8)
    else:
        codes, scales = fp8_codes(groups)
    codes = codes.flatten(1)[:, : values.shape[1]].contiguous()
    return Quantized(format, in_features, codes, scales.squeeze(-1).to(format.scale_dtype), zeros)


def code_values(weight: Quantized) -> Tensor:
    """`(codes - zeros) * scales` in float32, in the columns of the codes."""
    values = in_groups(weight.codes.float(), weight.format.group_width(weight.in_features))
    if weight.zeros is not None:
        values = values - weight.zeros[..., None]
    return (values * weight.scales[..., None]).flatten(1)[:, : weight.codes.shape[1]]


def dequantize(weight: Quantized) -> Tensor:
    """The float32 matrix of [out_features, in_features]."""
    values = code_values(weight)
    values = (rotate_back(values) if weight.format.rotated else values)[:, : weight.in_features]
    if weight.conditioning is not None:
        return weight.conditioning.restore(values)
    return values if weight.order is None else values[:, weight.order.argsort()]
