"""Other tools' formats. Each is one file here, and one row of `READERS`."""

from ..reader import Reader
from .auto_round import AutoRound
from .awq import Awq
from .bitsandbytes import Bitsandbytes
from .block_fp8 import BlockFp8
from .compressed_tensors import CompressedTensors
from .gptq import Gptq
from .mxfp4 import Mxfp4

READERS: dict[str, type[Reader]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
    "auto-round": AutoRound,
    "mxfp4": Mxfp4,
    "bitsandbytes": Bitsandbytes,
}
"""By the `quant_method` that a checkpoint states."""
