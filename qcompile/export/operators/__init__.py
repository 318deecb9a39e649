"""`torch.ops.qcompile`. Registered on import, so that an exported program finds them."""

from . import experts as experts
from . import paged as paged
from . import program as program
from . import quantized as quantized
from . import version1 as version1
