"""The native CPU kernels of csrc/, one of each per instruction set."""

from ...config import INSTRUCTION_SETS
from ...formats.format import CODE_DTYPES
from ..quantized import SCHEMES
from .attention import NativeAttention
from .linear import NativeLinear

KERNELS = [
    *(
        NativeLinear(isa, codes, scheme)
        for codes in CODE_DTYPES
        for scheme in SCHEMES
        for isa in INSTRUCTION_SETS
    ),
    *(NativeAttention(isa, dtype) for dtype in ("int8", "float") for isa in INSTRUCTION_SETS),
]
