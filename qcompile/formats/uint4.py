"""4-bit codes with zero points: `weight_dtype="int4"`, and most GPTQ and AWQ checkpoints."""

import torch

from .affine import Affine
from .format import Format


class Uint4(Affine):
    name = "uint4"
    label = "w4{}"
    weight_dtype = "int4"
    output_layer_dtype = "int8"
    bits = 4

    def choose_format(self, group_size: int | None, in_features: int) -> Format:
        # Narrow layers have few channels to average their errors over, and few bytes to save.
        by_shape = 32 if in_features < 768 else 64
        # bfloat16 scales cannot underflow, and the codes are rounded to the scale as it is stored.
        return Format(self, group_size or by_shape, torch.bfloat16, "rotated", conditioned=True)
