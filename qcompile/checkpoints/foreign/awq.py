"""AWQ's GEMM layout."""

from typing import Any, ClassVar

import torch

from ...formats.format import Quantized
from ..reader import INT32, Reader, split_words, unrotated, words_for


class Awq(Reader):
    markers: ClassVar = {".qweight": ".weight"}
    settings_file = "quant_config.json"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setting(self.settings, "bits", self.settings.get("w_bit", 4), 4)
        self.setting(self.settings, "version", self.settings.get("format", "gemm"), "gemm")
        self.setting(self.settings, "zero_point", True, True)
        self.group_size = self.settings.get("group_size", self.settings.get("q_group_size", 128))
        self.check_group(self.group_size)

    def features(self, layer: str) -> tuple[int, ...]:
        inputs, words = self.dimensions(f"{layer}.qweight", 2)
        return 8 * words, inputs

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        width = self.group_width(self.group_size, inputs)
        groups = -(-inputs // width)

        def fields(name: str, rows: int) -> torch.Tensor:
            words = self.tensors.read(f"{layer}.{name}", [rows, words_for(outputs, 4)], INT32)
            # A word holds the channels 0, 2, 4, 6, 1, 3, 5, 7.
            return split_words(words, 4).view(rows, -1, 2, 4).mT.flatten(1).T[:outputs]

        scales = self.scales(f"{layer}.scales", (groups, outputs)).T
        return unrotated(
            "uint4", fields("qweight", inputs), scales, fields("qzeros", groups), width
        )
