"""Other tools' formats. Each is one file here, and one row of `READERS`."""

from ..reader import Reader
from .awq import Awq
from .block_fp8 import BlockFp8
from .compressed_tensors import CompressedTensors
from .gptq import Gptq

READERS: dict[str, type[Reader]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
}
"""By the `quant_method` that a checkpoint states."""
