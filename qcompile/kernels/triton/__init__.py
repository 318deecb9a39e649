"""Kernels for NVIDIA GPUs. Triton itself is imported only once one of them is chosen."""

import importlib
import math
from typing import Any

import torch
from torch import Tensor

from ...formats import packing
from ...formats.conditioning import MOST_DIRECTIONS
from ...formats.format import CodeType, Quantized
from ...formats.fp8 import Fp8
from ...formats.int8 import Int8
from ...formats.uint4 import Uint4
from ...formats.uint8 import Uint8
from ...passes.graph.sites import AttentionSite, Heads, LinearSite, Pages, Scores
from ..interface import (
    AttentionKernel,
    BaseKernel,
    Device,
    Refusal,
    refuse_dtype,
    refuse_float_cache,
)
from ..libraries import refuse_library
from ..quantized import QuantizedKernel, WeightOnlyKernel


class TritonKernel(BaseKernel):
    device_type = "cuda"
    capabilities = range(80, 1000)

    def is_supported(self, device: Device) -> Refusal | None:
        if device.capability is None:
            return Refusal("needs an NVIDIA GPU")
        level, known = 10 * device.capability[0] + device.capability[1], self.capabilities
        if level not in known:
            wanted = f"sm{known.start} or later" if level < known.start else "an older GPU"
            return Refusal(f"needs {wanted}, got sm{level}")
        return refuse_library(device, "triton", "3.4", "cuda")

    def load(self) -> None:
        importlib.import_module(".launching", __name__)


class TritonLinear(TritonKernel, QuantizedKernel):
    """Rounds its input to the type of its codes, but gives no token a second row."""

    keeps_addresses = True

    def __init__(self, code_type: CodeType, oldest: int) -> None:
        super().__init__("triton_{}", code_type, "dynamic")
        self.capabilities, self.wide_peak = range(oldest, 1000), math.inf

    def lay_out(self, weight: Quantized) -> tuple[Tensor | None, ...]:
        """Scales and zero points by group first, so that a tile's are consecutive."""
        format, _, codes, scales, zeros, order, *_ = weight
        codes = format.code_type.join(codes)
        zeros = None if zeros is None else zeros.T.contiguous()
        conditioning = _with_room(weight) if format.conditioned else (None, None, None)
        return codes.view(torch.int8), scales.T.float().contiguous(), zeros, *conditioning, order

    def __call__(self, x: Tensor, constant: Any, bias: Tensor | None) -> Tensor:
        *weight, order = constant
        rows = x.reshape(-1, x.shape[-1])
        y: Tensor = torch.ops.qcompile.triton_linear(
            rows if order is None else rows[:, order], *weight, bias,
            str(self.layout.format), self.activation_scheme == "dynamic",
        )  # fmt: skip
        return y.view(*x.shape[:-1], y.shape[-1])


def _with_room(weight: Quantized) -> tuple[Tensor, Tensor, Tensor]:
    """The conditioning in shapes that no update changes, as a captured CUDA graph needs.

    Gives `packing.part_count`, the balance above the directions, and the loadings by direction.
    """
    codes, count = weight.codes, packing.part_count(weight.conditioning)
    vectors = codes.new_zeros(1 + MOST_DIRECTIONS, codes.shape[1], dtype=torch.float32)
    loadings = codes.new_zeros(MOST_DIRECTIONS, len(codes), dtype=torch.float32)
    if (conditioning := weight.conditioning) is not None:
        vectors[0, : weight.in_features] = conditioning.balance
        vectors[1:count, : weight.in_features] = conditioning.directions
        loadings[: count - 1] = conditioning.loadings.T
    return codes.new_full((1,), count, dtype=torch.int32), vectors, loadings


class TritonWeightOnly(TritonLinear, WeightOnlyKernel):
    """Decodes its codes to float16 in registers, so FP8 needs no hardware for it."""

    def __init__(self, code_type: CodeType, is_old: bool) -> None:
        WeightOnlyKernel.__init__(self, "triton_{}" + "_sm70" * is_old, code_type)
        self.capabilities = range(70, 80) if is_old else range(80, 1000)

    def can_implement(self, site: LinearSite) -> Refusal | None:
        if self.capabilities.start < 80 and site.input_dtype is not torch.float16:
            return Refusal(f"needs float16 activations before sm80, got {site.input_dtype}")
        return super().can_implement(site)


class TritonPagedAttention(TritonKernel, AttentionKernel):
    name = "triton_paged_attention"
    format = "float"
    capabilities = range(70, 1000)

    def can_implement(self, site: AttentionSite) -> Refusal | None:
        if site.head_size > 256:
            return Refusal(f"needs heads of at most 256 channels, got {site.head_size}")
        return refuse_float_cache(site) or refuse_dtype(site)

    def attend(self, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype) -> Tensor:
        assert isinstance(keys, Pages)
        y: Tensor = torch.ops.qcompile.triton_paged_attention(
            query.token_major(dtype), *keys[:6], *scores[:8]
        )
        return y


KERNELS = [
    TritonLinear(Int8(), 80),
    TritonLinear(Fp8(), 89),
    *(
        TritonWeightOnly(code_type, is_old)
        for code_type in (Int8(), Uint4(), Uint8(), Fp8())
        for is_old in (False, True)
    ),
    TritonPagedAttention(),
]
