"""AWQ, GPTQ and block FP8."""

from typing import Any

import torch

from ..formats.format import Quantized
from .reader import INT32, Reader, split_words, unrotated, words_for


class Awq(Reader):
    markers = ("qweight",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setting(self.settings, "bits", self.settings.get("w_bit", 4), 4)
        self.setting(self.settings, "version", self.settings.get("format", "gemm"), "gemm")
        self.setting(self.settings, "zero_point", True, True)

    def features(self, layer: str) -> tuple[int, ...]:
        inputs, words = self.tensors.shape(f"{layer}.qweight")
        return 8 * words, inputs

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        group_size = self.settings.get("group_size", self.settings.get("q_group_size", 128))
        width = self.group_width(group_size, inputs)
        groups = -(-inputs // width)

        def fields(name: str, rows: int) -> torch.Tensor:
            words = self.tensors.read(f"{layer}.{name}", [rows, words_for(outputs, 4)], INT32)
            # A word holds the channels 0, 2, 4, 6, 1, 3, 5, 7.
            return split_words(words, 4).view(rows, -1, 2, 4).mT.flatten(1).T[:outputs]

        scales = self.scales(f"{layer}.scales", (groups, outputs)).T
        return unrotated(
            "uint4", fields("qweight", inputs), scales, fields("qzeros", groups), width
        )


class Gptq(Reader):
    markers = ("qweight",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bits = int(self.setting(self.settings, "bits", 4, 4, 8))
        layout = self.settings.get("format", "gptq")
        self.layout = self.setting(self.settings, "checkpoint_format", layout, "gptq", "gptq_v2")
        self.setting(self.settings, "is_marlin_format", False, False)
        self.setting(self.settings, "rotation", None, None)

    def features(self, layer: str) -> tuple[int, ...]:
        words, outputs = self.tensors.shape(f"{layer}.qweight")
        return outputs, words * 32 // self.bits

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        bits, width = self.bits, self.group_width(self.settings.get("group_size"), inputs)
        groups = -(-inputs // width)
        words = self.tensors.read(f"{layer}.qweight", [words_for(inputs, bits), outputs], INT32)
        zeros = self.tensors.read(f"{layer}.qzeros", [groups, words_for(outputs, bits)], INT32)
        if self.layout == "gptq":
            # One was taken from every field of the word at once, so a borrow crosses fields.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        return unrotated(
            f"uint{bits}",
            split_words(words.T, bits)[:, :inputs],
            self.scales(f"{layer}.scales", (groups, outputs)).T,
            split_words(zeros, bits).T[:outputs],
            width,
            self.order(f"{layer}.g_idx", inputs, width),
        )


class BlockFp8(Reader):
    markers = ("weight_scale_inv", "weight_scale")
    unused = ("input_scale", "activation_scale", "k_scale", "v_scale", "kv_scale")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setting(self.settings, "fmt", "e4m3", "e4m3")

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        # Despite the name, `weight_scale_inv` multiplies.
        name = next(name for name in self.markers if f"{layer}.{name}" in self.tensors)
        default = [128, 128] if self.tensors.shape(f"{layer}.{name}")[1:] else [outputs, inputs]
        block = self.settings.get("weight_block_size") or default
        scales, width = self.blocks(layer, name, (outputs, inputs), block)
        return unrotated("fp8", self.fp8(f"{layer}.weight", outputs, inputs), scales, None, width)
