"""Convolutions that are not rounded, as steps of the same program as those that are."""

from ...passes.graph.sites import LinearSite
from ..interface import Refusal, refuse_dtype
from .native import NativeKernel

_NARROWEST_GROUP = 8
"""A group fills whole panels of 16 outputs, and torch's kernels waste less of them."""


class NativeFloatConvolution(NativeKernel):
    kind = "convolution"
    format = "float"
    takes_convolutions = True

    def __init__(self, isa: str) -> None:
        self.isa = isa
        self.name = f"cpu_convolution_float_{isa}"

    def can_implement(self, site: LinearSite) -> Refusal | None:
        width = site.out_features // site.groups
        if site.groups > 1 and not site.is_depthwise and width < _NARROWEST_GROUP:
            return Refusal(f"needs {_NARROWEST_GROUP} outputs to a group, got {width}")
        return refuse_dtype(site)
