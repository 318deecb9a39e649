"""FP8 with a scale for each block, as DeepSeek and Qwen publish it."""

from typing import Any

from ...formats.format import Quantized
from ..reader import Reader, unrotated

_SCALES = ("{weight}_scale_inv", "{weight}_scale", "{layer}.scale")
"""Despite its name, the first multiplies too."""


class BlockFp8(Reader):
    unused = ("input_scale", "activation_scale", "k_scale", "v_scale", "kv_scale")
    keeps_orientation = has_powers = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setting(self.settings, "fmt", "e4m3", "e4m3")
        self.setting(self.settings, "scale_fmt", "float", "float", "ue8m0")
        if block := self.settings.get("weight_block_size"):
            self.check_block(block)
            self.check_group(block[1], 128)

    def weights(self) -> list[str]:
        names = filter(self.tensors.is_fp8, self.tensors.files)
        return [name for name in names if self._scale_name(name.removesuffix(".weight"))]

    def features(self, layer: str) -> tuple[int, ...]:
        return tuple(self.tensors.shape(self._weight_name(layer)))

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        codes, name = self.fp8(self._weight_name(layer), outputs, inputs), self._scale_name(layer)
        default = [128, 128] if self.tensors.shape(name)[1:] else [outputs, inputs]
        block = self.settings.get("weight_block_size") or default
        scales, width = self.blocks(name, (outputs, inputs), block)
        return unrotated("fp8", codes, scales, None, width)

    def _weight_name(self, layer: str) -> str:
        """Stacked experts are a parameter, and no layer of their own."""
        return layer if layer in self.tensors else f"{layer}.weight"

    def _scale_name(self, layer: str) -> str:
        names = (name.format(layer=layer, weight=self._weight_name(layer)) for name in _SCALES)
        return next((name for name in names if name in self.tensors), "")
