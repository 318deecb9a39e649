"""The compressed-tensors format of vLLM and transformers."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ...formats.format import Quantized
from ...formats.nibbles import split_nibbles
from ..reader import INT32, Reader, in_blocks, split_words, unrotated, words_for

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized",
)  # fmt: skip
_NVFP4_GROUP, _MXFP4_GROUP = 16, 32
_SIZES = (torch.int64, torch.int32)


class CompressedTensors(Reader):
    markers: ClassVar = {".weight_scale": ".weight"}
    unused = (
        "input_scale", "input_global_scale", "input_zero_point", "output_scale",
        "output_zero_point", "q_scale", "k_scale", "v_scale", "k_zero_point", "v_zero_point",
    )  # fmt: skip

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setting(self.settings, "format", _FORMATS[0], *_FORMATS, "mixed-precision")
        self.setting(self.section(self.settings, "sparsity_config"), "format", "dense", "dense")
        if self.section(self.settings, "transform_config").get("config_groups"):
            self.refuse("transform_config changes what the weights mean, and is not supported")
        by_name = self.section(self.settings, "config_groups")
        groups = [self.section(by_name, name) for name in by_name]
        self.groups = [(self._targets(g), self._checked(g)) for g in groups if g.get("weights")]

    def _targets(self, group: dict[str, Any]) -> list[Any]:
        """Names and patterns."""
        if not isinstance(targets := group.get("targets") or [], list):
            self.refuse(f"targets must be a list, got {targets!r}")
        return [self.pattern(t[3:]) if t.startswith("re:") else t for t in map(str, targets)]

    def _checked(self, group: dict[str, Any]) -> dict[str, Any]:
        """The scheme of a group's weights, with its defaults."""
        self.setting(group, "format", _FORMATS[0], *_FORMATS)
        scheme = self.section(group, "weights")
        is_float = self.setting(scheme, "type", "int", "int", "float") == "float"
        bits = self.setting(scheme, "num_bits", 8, 4, 8)
        symmetric = self.setting(scheme, "symmetric", True, True, *[False] * (not is_float))
        default = "group" if scheme.get("group_size") else "tensor"
        if is_float and bits == 4:
            strategy = self.setting(scheme, "strategy", default, "group", "tensor_group")
            self.setting(scheme, "group_size", None, _NVFP4_GROUP, _MXFP4_GROUP)
        else:
            strategies = "tensor", "channel", "group", "block"
            if (strategy := self.setting(scheme, "strategy", default, *strategies)) == "group":
                self.check_group(scheme.get("group_size"), 128 if is_float else 32)
        return scheme | {
            "is_float": is_float, "num_bits": bits, "strategy": strategy, "symmetric": symmetric,
        }  # fmt: skip

    def features(self, layer: str) -> tuple[int, ...]:
        if f"{layer}.weight_shape" in self.tensors:
            return tuple(self.tensors.read(f"{layer}.weight_shape", [2], _SIZES).tolist())
        if f"{layer}.weight_packed" in self.tensors and self._scheme(layer)["is_float"]:
            outputs, pairs = self.dimensions(f"{layer}.weight_packed", 2)
            return outputs, 2 * pairs
        return super().features(layer)

    def _scheme(self, layer: str) -> dict[str, Any]:
        """A layer's own name decides before a pattern, and a pattern before a class."""
        for matches in (
            lambda target: target == layer,
            lambda target: not isinstance(target, str) and target.match(layer),
            lambda target: target == "Linear" or len(self.groups) == 1,
        ):
            for targets, scheme in self.groups:
                if any(map(matches, targets)):
                    return scheme
        return self.refuse(f"no entry of config_groups has {layer} among its targets")

    def _fp4(self, name: str, outputs: int, inputs: int, width: int) -> Quantized:
        groups, factor = self.whole_groups(f"{name}_packed", inputs, width), None
        pairs = self.tensors.read(f"{name}_packed", [outputs, inputs // 2], [torch.uint8])
        if width == _MXFP4_GROUP:
            scales = self.powers(f"{name}_scale", (outputs, groups))
        else:
            scales = self.fp8(f"{name}_scale", outputs, groups).bfloat16()
            factor = self.scales(f"{name}_global_scale", (1, 1)).float().reciprocal()
        return in_blocks("fp4", split_nibbles(pairs, 1), scales, width, factor)

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        scheme = self._scheme(layer)
        is_float, bits, strategy = scheme["is_float"], scheme["num_bits"], scheme["strategy"]
        zero_name, symmetric = f"{layer}.weight_zero_point", scheme["symmetric"]
        if symmetric and zero_name in self.tensors:
            self.tensors.read(zero_name)
        if is_float and bits == 4:
            return self._fp4(f"{layer}.weight", outputs, inputs, scheme["group_size"])
        if strategy == "group":
            width = self.group_width(scheme.get("group_size"), inputs, 128 if is_float else 32)
            scales = self.scales(f"{layer}.weight_scale", (outputs, -(-inputs // width)))
        else:
            blocks = {"tensor": [outputs, inputs], "channel": [1, inputs]}
            block = blocks.get(strategy, scheme.get("block_structure"))
            scales, width = self.blocks(f"{layer}.weight_scale", (outputs, inputs), block)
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
