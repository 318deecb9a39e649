"""The last resort for a loaded model's packed weight: a float copy, which is made only once."""

import copy

import torch.nn.functional as F
from torch import Tensor

from ..formats import packing, rounding
from ..formats.format import Layout
from ..formats.table import parse_format
from ..passes.graph.sites import LinearSite
from .interface import Device, Kernel, Refusal, digest, refuse_dtype


class Unpacked(Kernel):
    format = "float"
    _site: LinearSite | None = None

    def __init__(self, device_type: str) -> None:
        self.name, self.device_type = f"aten_unpacked_{device_type}", device_type

    def is_supported(self, device: Device) -> Refusal | None:
        is_nvidias = device.type == "cuda" and not device.name
        return Refusal("needs a GPU of Apple's or AMD's") if is_nvidias else None

    def refuse_format(self, site: LinearSite) -> Refusal | None:
        return None if site.stored else Refusal("needs a packed weight")

    def can_implement(self, site: LinearSite) -> Refusal | None:
        return refuse_dtype(site)

    def bind(self, site: LinearSite) -> "Unpacked":
        bound = copy.copy(self)
        bound._site = site
        return bound

    def prepare(self, weight: Tensor) -> Tensor:
        """On the host, since a GPU may lack the codes' dtype."""
        site = self._site
        assert site is not None
        assert site.format is not None
        layout = Layout(parse_format(site.format), site.out_features, site.in_features)
        values = rounding.dequantize(packing.unpack(weight.cpu(), layout))
        return values.to(weight.device, site.input_dtype).contiguous()

    def __call__(self, x: Tensor, constant: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x.to(constant.dtype), constant, None if bias is None else bias.to(constant))

    @property
    def config_hash(self) -> str:
        return digest([super().config_hash, repr(self._site)])


KERNELS = [Unpacked("cuda"), Unpacked("mps")]
