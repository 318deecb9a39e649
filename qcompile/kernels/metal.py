"""Torch's weight-only products on Apple's GPUs. They run in float32, which a rotation needs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import rotation
from ..formats.format import Quantized
from ..formats.int8 import Int8
from ..formats.table import parse_format
from ..formats.uint4 import Uint4
from ..passes.graph.sites import LinearSite
from .interface import Refusal
from .quantized import LibraryKernel, WeightOnlyKernel

_OUTPUT_MULTIPLE = 32
_GROUP_SIZES = (32, 64, 128, 256)
_MIDDLE_CODE = 8
"""Torch's 4-bit weight is `(code - 8) * scale + offset`."""


class MetalKernel(WeightOnlyKernel, LibraryKernel):
    device_type = "mps"
    prepares_on_host = True
    code_parts = 3

    def lay_out_codes(self, weight: Quantized) -> tuple[Tensor, ...]:
        """The last part arranges an input: it is the rotation's matrix, the order, or empty."""
        codes, scales, zeros = (
            x if x is None else F.pad(x, (0, 0, 0, -len(x) % _OUTPUT_MULTIPLE))
            for x in (weight.codes, weight.scales.float(), weight.zeros)
        )
        arrangement = torch.empty(0) if weight.order is None else weight.order
        if weight.format.rotated:
            arrangement = rotation.matrix(weight.in_features)
        padded = weight._replace(codes=codes, scales=scales, zeros=zeros)  # type: ignore[arg-type]
        return *self.operands(padded), arrangement

    def multiply_codes(self, rows: Tensor, *parts: Tensor) -> Tensor:
        *operands, arrangement = parts
        format, out_features, _ = self.layout
        if format.rotated:
            rows = rotation.rotate_by(arrangement, rows)
        else:
            rows = format.arrange(rows, arrangement if format.ordered else None)
        return self.multiply(rows.contiguous(), *operands)[:, :out_features]

    def operands(self, weight: Quantized) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def multiply(self, rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        raise NotImplementedError


class MetalInt8(MetalKernel):
    def operands(self, weight: Quantized) -> tuple[Tensor, Tensor]:
        return weight.codes, weight.scales.squeeze(1)

    def multiply(self, rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(rows, codes, scales)


class MetalInt4(MetalKernel):
    def can_implement(self, site: LinearSite) -> Refusal | None:
        assert site.format is not None
        width = parse_format(site.format).group_width(site.in_features)
        if width not in _GROUP_SIZES or rotation.padded_size(site.in_features) % width:
            return Refusal(f"needs whole groups of {_GROUP_SIZES} channels, got {width}")
        return super().can_implement(site)

    def operands(self, weight: Quantized) -> tuple[Tensor, Tensor]:
        assert weight.zeros is not None
        offsets = (_MIDDLE_CODE - weight.zeros.float()) * weight.scales
        pairs = weight.codes[:, ::2] << 4 | weight.codes[:, 1::2]
        return pairs, torch.stack([weight.scales.T, offsets.T], -1).contiguous()

    def prepare(self, weight: Tensor) -> tuple[Tensor, ...]:
        pairs, *rest = super().prepare(weight)
        return torch._convert_weight_to_int4pack(pairs, 2), *rest

    def multiply(self, rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        width = self.layout.format.group_width(self.layout.in_features)
        return torch._weight_int4pack_mm(rows, codes, width, scales)


KERNELS = [MetalInt8("metal_{}", Int8()), MetalInt4("metal_{}", Uint4())]
