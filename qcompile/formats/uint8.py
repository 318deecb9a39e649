"""8-bit codes with zero points, which only other tools' checkpoints have."""

from .affine import Affine


class Uint8(Affine):
    name = "uint8"
    label = "w8{}_grouped"
    weight_dtype = "int8"
