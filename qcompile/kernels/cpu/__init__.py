"""The native CPU kernels of csrc/, one of each per instruction set."""

from ...config import INSTRUCTION_SETS
from ...formats.blocks import BLOCK_CODES
from ...formats.fp8 import Fp8
from ...formats.int8 import Int8
from ...formats.uint4 import Uint4
from ...formats.uint8 import Uint8
from ..quantized import SCHEMES
from .attention import NativeAttention
from .convolution import NativeFloatConvolution
from .linear import NativeLinear

CODE_TYPES = (Int8(), Uint4(), Uint8(), Fp8(), *BLOCK_CODES)
"""Those that csrc/linear/ multiplies by."""

KERNELS = [
    *(
        NativeLinear(isa, code_type, scheme)
        for code_type in CODE_TYPES
        for scheme in SCHEMES
        for isa in INSTRUCTION_SETS
    ),
    *(NativeAttention(isa, dtype) for dtype in ("int8", "float") for isa in INSTRUCTION_SETS),
    *map(NativeFloatConvolution, INSTRUCTION_SETS),
]
