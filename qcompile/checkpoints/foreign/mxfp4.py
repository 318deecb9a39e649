"""gpt-oss's MXFP4: stacked experts, with a power of two for each 32 values."""

from typing import ClassVar

import torch

from ...formats.format import Quantized
from ...formats.nibbles import split_nibbles
from ..reader import Reader, in_blocks

GROUP = 32


class Mxfp4(Reader):
    markers: ClassVar = {"_blocks": ""}

    def features(self, layer: str) -> tuple[int, ...]:
        *leading, groups, _ = self.dimensions(f"{layer}_blocks", 4, 3)
        return *leading, groups * GROUP

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        shape = outputs, self.whole_groups(f"{layer}_blocks", inputs, GROUP)
        pairs = self.tensors.read(f"{layer}_blocks", (*shape, GROUP // 2), [torch.uint8])
        scales = self.powers(f"{layer}_scales", shape)
        return in_blocks("fp4", split_nibbles(pairs.flatten(1), 1), scales, GROUP)
