"""The native CPU kernels of csrc/, one of each per instruction set."""

from ...config import INSTRUCTION_SETS
from ..int8 import SCHEMES
from .attention import NativeAttention
from .linear import NativeInt8

KERNELS = [
    *(NativeInt8(isa, scheme) for scheme in SCHEMES for isa in INSTRUCTION_SETS),
    *(NativeAttention(isa, dtype) for dtype in ("int8", "float") for isa in INSTRUCTION_SETS),
]
