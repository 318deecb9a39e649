"""GPTQ, in versions 1 and 2."""

from typing import Any

from ...formats.format import Quantized
from ..reader import INT32, Reader, split_words, unrotated, words_for


class Gptq(Reader):
    markers = ("qweight",)
    settings_file = "quantize_config.json"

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
