"""FP8 with a scale for each block, as DeepSeek and Qwen publish it."""

from typing import Any

from ...formats.format import Quantized
from ..reader import Reader, unrotated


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
