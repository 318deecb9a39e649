"""`torch.ops.qcompile`. Registered on import, so that an exported program finds them."""

from . import fused as fused
from . import paged as paged
from . import quantized as quantized
