"""Weights and settings in the compressed-tensors format, for other engines."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import fp8, int8, rounding
from ..formats.affine import Affine
from ..formats.format import Format, Layout, Quantized
from ..formats.groups import step_for
from ..formats.nibbles import join_nibbles
from ..formats.uint4 import Uint4
from .reader import unrotated

_LARGEST = {"int4": 7, "int8": int8.LARGEST, "fp8": fp8.LARGEST}
_INT8_PER_TOKEN = {
    "num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True,
}  # fmt: skip


def round_unrotated(matrix: Tensor, layout: Layout) -> Quantized:
    """The nearest thing to `layout` that other engines read, with scales in the weight's dtype."""
    format, matrix = layout.format, matrix.detach()
    if format.code_type == Uint4():
        group_size = whole_groups(format.group_size, layout.in_features)
        return rounding.quantize(matrix, Format(Uint4(), group_size, matrix.dtype, "plain"))
    return round_symmetric(matrix, format.code_type.weight_dtype)


def whole_groups(group_size: int, width: int) -> int:
    """The format has no partial groups."""
    return next((size for size in (group_size, 64, 32) if width % size == 0), 0)


def round_symmetric(matrix: Tensor, weight_dtype: str, group_size: int = 0) -> Quantized:
    """Without zero points. A `group_size` of 0 gives each row one scale."""
    if weight_dtype not in _LARGEST:
        raise ValueError(f'compressed-tensors cannot hold weight_dtype="{weight_dtype}"')
    width, largest = group_size or matrix.shape[1], _LARGEST[weight_dtype]
    groups = matrix.detach().float().reshape(-1, width)
    scales = step_for(groups, largest).clamp_min(torch.finfo(matrix.dtype).tiny)
    scales = scales.to(matrix.dtype)
    exact = (groups / scales).clamp(-largest, largest).view(matrix.shape)
    scales = scales.view(len(matrix), -1)
    if weight_dtype == "fp8":
        return unrotated("fp8", exact.to(torch.float8_e4m3fn), scales, None, width)
    zeros = torch.full_like(scales, largest + 1, dtype=torch.uint8)
    return unrotated(f"u{weight_dtype}", (exact.round() + largest + 1).byte(), scales, zeros, width)


def _join_words(fields: Tensor, bits: int) -> Tensor:
    fields = F.pad(fields, (0, -fields.shape[1] % (32 // bits))).contiguous()
    return (fields if bits == 8 else join_nibbles(fields, 1)).view(torch.int32)


def encode(
    name: str, weight: Quantized, rounds_activations: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A layer's entry in `config_groups`, less its targets, and its tensors."""
    format, inputs, scales, zeros = weight.format, weight.in_features, weight.scales, weight.zeros
    codes, width, bits = weight.codes[:, :inputs], format.group_width(inputs), format.code_type.bits
    scheme: dict[str, Any] = {"num_bits": bits, "symmetric": True, "strategy": "channel"}
    if format.channels != "plain":
        raise ValueError(
            f"{name} is {'rotated' if format.rotated else 'reordered'}, which compressed-tensors "
            "cannot hold; save from the float model, without calibration"
        )
    if not isinstance(format.code_type, Affine | fp8.Fp8):
        raise ValueError(f"compressed-tensors cannot hold {name}'s {format.code_type.name} codes")
    if zeros is None:
        if width < inputs:
            blocks = scales[::128]
            if width != 128 or not torch.equal(
                blocks.repeat_interleave(128, 0)[: len(scales)], scales
            ):
                raise ValueError(f"{name} has FP8 scales that are not in blocks of 128 x 128")
            scheme, scales = scheme | {"strategy": "block", "block_structure": [128, 128]}, blocks
        group = {"format": "float-quantized", "weights": scheme | {"type": "float"}}
        return group, {"weight": codes, "weight_scale": scales}
    is_symmetric = bool((zeros == 2 ** (bits - 1)).all())
    if rounds_activations and bits == 8 and is_symmetric and width >= inputs:
        # W8A8, which is what vLLM's CPU kernels run.
        group = {"format": "int-quantized", "weights": scheme | {"type": "int"}}
        signed = (codes - zeros).view(torch.int8)
        return group | {"input_activations": _INT8_PER_TOKEN}, {
            "weight": signed,
            "weight_scale": scales,
        }
    if width < inputs:
        scheme |= {"strategy": "group", "group_size": width}
    tensors = {
        "weight_packed": _join_words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }
    if not is_symmetric:
        scheme["symmetric"] = False
        tensors["weight_zero_point"] = _join_words(zeros.T, bits).T
    return {"format": "pack-quantized", "weights": scheme | {"type": "int"}}, tensors


def settings_for(
    layers: dict[str, dict[str, Any]], patterns: dict[str, dict[str, Any]], ignored: list[str]
) -> dict[str, Any]:
    """The `quantization_config` for entries by layer, and by regular expression."""
    distinct = list({repr(group): group for group in layers.values()}.values())

    def targets(group: dict[str, Any]) -> list[str]:
        return ["Linear"] if len(distinct) == 1 else [n for n, g in layers.items() if g == group]

    groups = [group | {"targets": targets(group)} for group in distinct]
    groups += [group | {"targets": [f"re:{pattern}"]} for pattern, group in patterns.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
    }
