"""What all kernels for rotated int8 weights have in common."""

from ..formats import int8
from ..passes.sites import LinearSite
from .interface import Kernel, Refusal, refuse_to_quantize

SCHEMES = {"dynamic": "w8a8", "none": "w8a16"}


class Int8Linear(Kernel):
    def __init__(self, name: str, activation_scheme: str) -> None:
        """`name` has a `{}` where the format goes."""
        self.format = SCHEMES[activation_scheme]
        self.name = name.format(self.format)
        self.policy = {"weight_dtype": "int8", "activation_scheme": activation_scheme}
        self.wide_peak = int8.WIDE_PEAK[activation_scheme]

    def can_implement(self, site: LinearSite) -> Refusal | None:
        if site.in_features > int8.MOST_CHANNELS:
            return Refusal(
                f"int32 sums allow {int8.MOST_CHANNELS} input channels, got {site.in_features}"
            )
        return refuse_to_quantize(site)
