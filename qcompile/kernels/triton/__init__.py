"""Kernels for NVIDIA's and AMD's GPUs. Triton itself is imported only once one is chosen."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats.format import CodeType
from ...formats.fp8 import Fp8
from ...formats.int8 import Int8
from ...formats.uint4 import Uint4
from ...formats.uint8 import Uint8
from ...passes.graph.sites import (
    AttentionSite,
    Branch,
    Heads,
    LinearSite,
    Norm,
    Pages,
    Product,
    Scores,
)
from ..interface import AttentionKernel, BaseKernel, Device, Refusal, refuse_dtype
from ..libraries import refuse_library
from ..quantized import PackedKernel, WeightOnlyKernel

AMD_TARGETS = ("gfx942",)
WITH_TENSOR_CORES = range(80, 1000)
"""Triton uses none before sm80."""
WITHOUT_TENSOR_CORES = range(70, 80)

_MOST_TOKENS_ONE_BY_ONE = 8
"""Without tensor cores each token reads the weight anew. From here on, unpacking it costs less."""


class TritonKernel(BaseKernel):
    device_type = "cuda"
    capabilities = WITH_TENSOR_CORES

    def is_supported(self, device: Device) -> Refusal | None:
        known = self.capabilities
        if device.capability is not None:
            if (level := 10 * device.capability[0] + device.capability[1]) not in known:
                wanted = f"sm{known.start} or later" if level < known.start else "an older GPU"
                return Refusal(f"needs {wanted}, got sm{level}")
        elif known != WITH_TENSOR_CORES:
            return Refusal("needs an NVIDIA GPU")
        elif device.name not in AMD_TARGETS:
            wanted = f"needs an NVIDIA GPU or AMD's {', '.join(AMD_TARGETS)}"
            return Refusal(f"{wanted}, got {device.name}" if device.name else wanted)
        return refuse_library(device, "triton", "3.4", "cuda")

    def load(self) -> None:
        importlib.import_module(f".{self.kind}", __name__)

    @property
    def has_tensor_cores(self) -> bool:
        return self.capabilities != WITHOUT_TENSOR_CORES


class TritonLinear(TritonKernel, PackedKernel):
    """Rounds its input to the type of its codes, but gives no token a second row."""

    keeps_addresses = True
    converts_rows = True
    layout_version = 4

    def __init__(self, code_type: CodeType, capabilities: range) -> None:
        super().__init__("triton_{}", code_type, "dynamic")
        self.capabilities, self.wide_peak = capabilities, math.inf

    def __call__(self, x: Tensor, constant: Tensor, bias: Tensor | None) -> Tensor:
        branch = Branch(Product(constant, bias, x.dtype, self.__call__), x.dtype)
        if (results := self.run_step(x, None, [branch])) is not None:
            return results[0]
        weight = self.read_rows(constant, None, x.dtype)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))

    def run_step(
        self, x: Tensor, norm: Norm | None, branches: Sequence[Branch]
    ) -> list[Tensor] | None:
        from . import linear

        if not self.has_tensor_cores and x.numel() > _MOST_TOKENS_ONE_BY_ONE * x.shape[-1]:
            return None
        # Each product's `multiply` is the call of a copy of this kernel, bound to its sizes.
        sizes = [branch.product.multiply.__self__.layout.out_features for branch in branches]
        rounded_to = self.code_type.dtype if self.activation_scheme == "dynamic" else torch.float16
        format = str(self.layout.format)
        return linear.run_step(x, norm, branches, sizes, format, rounded_to, self.has_tensor_cores)

    def read_rows(
        self, packed: Tensor, rows: Tensor | None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        from . import linear

        format, outputs, channels = self.layout
        if rows is not None:
            # As torch's own lookup, this fails on the device, and so does not wait for it.
            in_range = ((rows >= 0) & (rows < outputs)).all()
            torch._assert_async(in_range, f"index out of range in a table of {outputs} rows")
        y: Tensor = linear.dequantize(packed, rows, str(format), outputs, channels, dtype)
        return y


class TritonWeightOnly(TritonLinear, WeightOnlyKernel):
    """Decodes its codes to float16 in registers, so FP8 needs no hardware for it."""

    def __init__(self, code_type: CodeType, capabilities: range) -> None:
        self.capabilities = capabilities
        suffix = "" if self.has_tensor_cores else "_sm70"
        WeightOnlyKernel.__init__(self, "triton_{}" + suffix, code_type)

    def can_implement(self, site: LinearSite) -> Refusal | None:
        if not self.has_tensor_cores and site.input_dtype is not torch.float16:
            return Refusal(f"needs float16 activations before sm80, got {site.input_dtype}")
        return super().can_implement(site)


class TritonPagedAttention(TritonKernel, AttentionKernel):
    format = "float"

    def __init__(self, capabilities: range) -> None:
        self.capabilities = capabilities
        self.name = "triton_paged_attention" + ("" if self.has_tensor_cores else "_sm70")

    def can_implement(self, site: AttentionSite) -> Refusal | None:
        if site.cache_dtype is None:
            return Refusal("needs a paged cache; the device's own attention serves the rest")
        if site.has_sinks:
            return Refusal("takes no attention sinks")
        if site.head_size > 256:
            return Refusal(f"needs heads of at most 256 channels, got {site.head_size}")
        return refuse_dtype(site)

    def append(self, *arguments: Any) -> None:
        *cache, key, value = arguments
        torch.ops.qcompile.triton_append(*cache, key.transpose(1, 2), value.transpose(1, 2))

    def attend(self, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype) -> Tensor | None:
        assert isinstance(keys, Pages)
        if not self.has_tensor_cores and query.tensor.shape[2] > _MOST_TOKENS_ONE_BY_ONE:
            return None
        y: Tensor = torch.ops.qcompile.triton_attend(
            query.token_major(dtype), *keys[:6], *scores[:8], self.has_tensor_cores
        )
        return y


_GENERATIONS = WITH_TENSOR_CORES, WITHOUT_TENSOR_CORES
KERNELS = [
    TritonLinear(Int8(), WITH_TENSOR_CORES),
    TritonLinear(Fp8(), range(89, 1000)),
    *(
        TritonWeightOnly(code_type, capabilities)
        for code_type in (Int8(), Uint4(), Uint8(), Fp8())
        for capabilities in _GENERATIONS
    ),
    *map(TritonPagedAttention, _GENERATIONS),
]
