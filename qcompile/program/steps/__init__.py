"""The kinds of step. Each is defined once: its views, checks, reference and native form."""

# JSON names a kind, which is looked up among the subclasses of `Step`.
from . import attention as attention
from . import convolution as convolution
from . import elementwise as elementwise
from . import indexing as indexing
from . import linear as linear
from . import lookup as lookup
from . import norm as norm
from . import reductions as reductions
