"""The compressed-tensors format of vLLM and transformers, read and written."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import fp8, int8, rounding
from ...formats.affine import Affine
from ...formats.format import Format, Layout, Quantized
from ...formats.groups import step_for
from ...formats.nibbles import join_nibbles
from ...formats.uint4 import Uint4
from ..reader import INT32, Reader, split_words, unrotated, words_for

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_LARGEST = {"int4": 7, "int8": int8.LARGEST, "fp8": fp8.LARGEST}
_INT8_PER_TOKEN = {
    "num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True,
}  # fmt: skip


class CompressedTensors(Reader):
    markers = ("weight_scale",)
    unused = (
        "input_scale", "input_zero_point", "output_scale", "output_zero_point",
        "q_scale", "k_scale", "v_scale", "k_zero_point", "v_zero_point",
    )  # fmt: skip

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setting(self.settings, "format", _FORMATS[0], *_FORMATS, "mixed-precision")
        self.setting(self.settings.get("sparsity_config") or {}, "format", "dense", "dense")
        if (self.settings.get("transform_config") or {}).get("config_groups"):
            self.refuse("transform_config changes what the weights mean, and is not supported")

    def features(self, layer: str) -> tuple[int, ...]:
        if f"{layer}.weight_shape" not in self.tensors:
            return super().features(layer)
        return tuple(self.tensors.read(f"{layer}.weight_shape", [2]).tolist())

    def _scheme(self, layer: str) -> dict[str, Any]:
        """A layer's own name decides before a pattern, and a pattern before a class."""
        groups = [g for g in self.settings.get("config_groups", {}).values() if g.get("weights")]
        for matches in (
            lambda target: target == layer,
            lambda target: target.startswith("re:") and re.match(target[3:], layer),
            lambda target: target == "Linear" or len(groups) == 1,
        ):
            for group in groups:
                if any(map(matches, group.get("targets", ()))):
                    return dict(group["weights"])
        return self.refuse(f"no entry of config_groups has {layer} among its targets")

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        scheme = self._scheme(layer)
        is_float = self.setting(scheme, "type", "int", "int", "float") == "float"
        bits = self.setting(scheme, "num_bits", 8, *([8] if is_float else [4, 8]))
        default = "group" if scheme.get("group_size") else "tensor"
        strategy = self.setting(scheme, "strategy", default, "tensor", "channel", "group", "block")
        if strategy == "group":
            width = self.group_width(scheme.get("group_size"), inputs, 128 if is_float else 32)
            scales = self.scales(f"{layer}.weight_scale", (outputs, -(-inputs // width)))
        else:
            blocks = {"tensor": [outputs, inputs], "channel": [1, inputs]}
            block = blocks.get(strategy, scheme.get("block_structure"))
            scales, width = self.blocks(layer, "weight_scale", (outputs, inputs), block)
        zero_name = f"{layer}.weight_zero_point"
        symmetric = self.setting(
            scheme, "symmetric", True, *([True] if is_float else [True, False])
        )
        if symmetric and zero_name in self.tensors:
            self.tensors.read(zero_name)
        if is_float:
            return unrotated(
                "fp8", self.fp8(f"{layer}.weight", outputs, inputs), scales, None, width
            )

        if f"{layer}.weight_packed" in self.tensors:
            if self.features(layer) != (outputs, inputs):
                self.tensors.fail(f"{layer}.weight_shape", f"must be {[outputs, inputs]}")
            shape = outputs, words_for(inputs, bits)
            words = self.tensors.read(f"{layer}.weight_packed", shape, INT32)
            codes = split_words(words, bits)[:, :inputs]
        else:
            codes = self._unsigned(f"{layer}.weight", (outputs, inputs), bits)
        if symmetric:
            zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        else:
            zeros = self._zeros(zero_name, scales.shape, bits)
        order = self.order(f"{layer}.weight_g_idx", inputs, width)
        return unrotated(f"uint{bits}", codes, scales, zeros, width, order)

    def _unsigned(self, name: str, shape: tuple[int, ...] | None, bits: int) -> Tensor:
        codes = self.tensors.read(name, shape, (torch.int8,)).view(torch.uint8) + (1 << bits - 1)
        if int(codes.max()) >= 2**bits:
            self.tensors.fail(name, f"has values that do not fit in {bits} bits")
        return codes

    def _zeros(self, name: str, shape: torch.Size, bits: int) -> Tensor:
        if torch.Size(self.tensors.shape(name)).numel() == 1:
            return self._unsigned(name, None, bits).reshape(1, 1).expand(shape)
        if self.tensors.shape(name) == list(shape):
            return self._unsigned(name, shape, bits)
        words = self.tensors.read(name, [words_for(shape[0], bits), shape[1]], INT32)
        return split_words(words.T, bits).T[: shape[0]]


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
