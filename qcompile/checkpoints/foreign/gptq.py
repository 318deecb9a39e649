"""GPTQ, in versions 1 and 2, with GPTQModel's settings for single layers."""

from typing import Any, ClassVar

from ...formats.format import Quantized
from ..reader import INT32, Reader, split_words, unrotated, words_for


class Gptq(Reader):
    markers: ClassVar = {".qweight": ".weight"}
    settings_file = "quantize_config.json"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        layout = self.settings.get("format", "gptq")
        self.layout = self.setting(self.settings, "checkpoint_format", layout, "gptq", "gptq_v2")
        self.setting(self.settings, "is_marlin_format", False, False)
        self.setting(self.settings, "rotation", None, None)
        self.setting(self.settings, "pack_dtype", "int32", "int32")
        self.overrides = [
            (self.pattern(text.removeprefix("+:")), self.section(overrides, text))
            for overrides in [self.section(self.settings, "dynamic")]
            for text in overrides
            # A layer that such a pattern leaves in float has no codes to read.
            if not text.startswith("-:")
        ]
        for override in ({}, *(override for _, override in self.overrides)):
            self.check_group(self._scheme_with(override)[1])

    def scheme(self, layer: str) -> tuple[int, Any]:
        """A layer's bits and group size. The first pattern that matches decides."""
        return self._scheme_with(next((x for p, x in self.overrides if p.match(layer)), {}))

    def _scheme_with(self, override: dict[str, Any]) -> tuple[int, Any]:
        settings = self.settings | override
        self.setting(settings, "adapter", None, None)
        return int(self.setting(settings, "bits", 4, 4, 8)), settings.get("group_size")

    def features(self, layer: str) -> tuple[int, ...]:
        words, outputs = self.dimensions(f"{layer}.qweight", 2)
        return outputs, words * 32 // self.scheme(layer)[0]

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        bits, group_size = self.scheme(layer)
        width = self.group_width(group_size, inputs)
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
