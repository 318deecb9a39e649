"""Weight-only products and paged attention in Intel's extension for PyTorch."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import pages
from ..formats.format import Quantized
from ..formats.groups import step_for
from ..formats.int8 import Int8
from ..formats.nibbles import join_nibbles
from ..formats.uint4 import Uint4
from ..formats.uint8 import Uint8
from ..passes.graph.sites import AttentionSite, Heads, LinearSite, Pages, Scores
from .interface import (
    AttentionKernel,
    Device,
    MissingLibrary,
    Refusal,
    refuse_dtype,
    refuse_float_cache,
)
from .libraries import load_operator, refuse_extension
from .quantized import LibraryKernel, WeightOnlyKernel

_LIBRARY = "intel_extension_for_pytorch"


@dataclass(frozen=True)
class _Prepacked:
    context: Any
    """Owns the repacked weight."""
    order: Tensor | None
    nbytes: int


class IpexLinear(WeightOnlyKernel, LibraryKernel):
    code_parts = 1

    def is_supported(self, device: Device) -> Refusal | None:
        return refuse_extension(device, _LIBRARY, "ipex")

    def load(self) -> None:
        is_cpu = self.device_type == "cpu"
        load_operator(_LIBRARY, "torch_ipex.ipex_woq_linear" if is_cpu else "torch_ipex.mm_int4")

    def multiply_codes(self, rows: Tensor, *parts: Any) -> Tensor:
        (constant,) = parts
        rows = self.layout.format.arrange(rows, constant.order)
        return self.multiply(rows, constant.context)[:, : self.layout.out_features]

    def multiply(self, rows: Tensor, context: Any) -> Tensor:
        raise NotImplementedError


class IpexInt4(IpexLinear):
    def __init__(self, name: str, device_type: str) -> None:
        super().__init__(name, Uint4())
        self.device_type = device_type

    def is_supported(self, device: Device) -> Refusal | None:
        found = device.libraries.get(_LIBRARY, "none")
        if self.device_type == "xpu" and not found.endswith("+xpu"):
            # The extra installs the build for CPUs, which refuses a weight on any other device.
            return Refusal(MissingLibrary(f"needs a +xpu build of {_LIBRARY}, got {found}"))
        return super().is_supported(device)

    def can_implement(self, site: LinearSite) -> Refusal | None:
        if self.device_type == "xpu" and site.input_dtype is not torch.float16:
            return Refusal(f"needs float16 activations, got {site.input_dtype}")
        return super().can_implement(site)

    def lay_out_codes(self, weight: Quantized) -> tuple[_Prepacked]:
        from intel_extension_for_pytorch.llm.quantization import (
            IPEXWeightOnlyQuantizedLinear,
            QuantMethod,
        )

        format, in_features, codes, scales, zeros, order, *_ = weight
        assert zeros is not None
        # Its kernels take whole blocks of output channels.
        codes, scales, zeros = (F.pad(x, (0, 0, 0, -len(x) % 64)) for x in (codes, scales, zeros))
        dtype = torch.float32 if self.device_type == "cpu" else torch.float16
        parts = _awq_words(codes), scales.T.to(dtype).contiguous(), _awq_words(zeros)
        width = format.group_width(in_features) if scales.shape[1] > 1 else -1
        # Without a qconfig it multiplies in 16 bits, which lose far less than the codes have lost.
        layer = IPEXWeightOnlyQuantizedLinear.from_weight(
            *parts, codes.shape[1], len(codes), group_size=width, quant_method=QuantMethod.AWQ_GEMM
        )
        return (_Prepacked(layer, order, sum(part.nbytes for part in parts)),)

    def multiply(self, rows: Tensor, context: Any) -> Tensor:
        # It multiplies in float16 or bfloat16, and the rotation's sums could overflow the first.
        steps = step_for(rows, 1)
        rows = rows / steps
        y: Tensor = context(rows if self.device_type == "cpu" else rows.half())
        return y * steps


def _awq_words(fields: Tensor) -> Tensor:
    """[inputs, outputs / 8], with the channels 0, 2, 4, 6, 1, 3, 5, 7 in each word."""
    shuffled = fields.T.reshape(fields.shape[1], -1, 4, 2).mT.flatten(1)
    return join_nibbles(shuffled, 1).contiguous().view(torch.int32)


class IpexInt8(IpexLinear):
    def lay_out_codes(self, weight: Quantized) -> tuple[_Prepacked]:
        from intel_extension_for_pytorch.quantization import WoqWeightDtype

        format, in_features, codes, scales, zeros, order, *_ = weight
        if zeros is not None:
            codes, zeros = (codes ^ 128).view(torch.int8), zeros.float() - 128
        width, scales = format.group_width(in_features), scales.float()
        if width == codes.shape[1]:
            width, scales, zeros = -1, scales[:, 0], None if zeros is None else zeros[:, 0]
        context = torch.ops.ipex_prepack.weight_only_qlinear_prepack(
            codes, WoqWeightDtype.INT8, codes.shape, scales, zeros, None, None, None, width, 0, 0,
            False,
        )  # fmt: skip
        return (_Prepacked(context, order, codes.nbytes + scales.nbytes),)

    def multiply(self, rows: Tensor, context: Any) -> Tensor:
        y: Tensor = torch.ops.torch_ipex.ipex_woq_linear(rows, context.get_data_handle())
        return y


class IpexPagedAttention(AttentionKernel):
    """Reads e5m2 pages in place. IPEX ignores scales, so this kernel writes its tokens unscaled."""

    name = "ipex_paged_attention"
    format = "bfloat16"

    def is_supported(self, device: Device) -> Refusal | None:
        return refuse_extension(device, _LIBRARY, "ipex")

    def can_implement(self, site: AttentionSite) -> Refusal | None:
        if site.cache_dtype is not torch.float8_e5m2:
            return Refusal('needs a paged cache with kv_cache_dtype="fp8_e5m2"')
        return refuse_float_cache(site) or refuse_dtype(site)

    def load(self) -> None:
        load_operator(_LIBRARY, "torch_ipex.flash_attn_varlen_func")

    def append(self, *arguments: Any) -> None:
        cache, _, table, lengths, _, key, _ = arguments
        pages.check_table(cache, table, lengths, key.shape[2])
        pages.append(*arguments, unscaled=True)  # type: ignore[misc]

    def attend(self, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype) -> Tensor | None:
        from intel_extension_for_pytorch.llm.modules import PagedAttention

        assert isinstance(keys, Pages)
        cache, _, table, lengths, layer, longest, _ = keys
        batch, _, tokens, _ = query.tensor.shape
        pages.check_table(cache, table, lengths, tokens)
        if not (_is_causal(scores, keys, tokens) and pages.is_unscaled(*keys[:5])):
            return None
        q = query.token_major(torch.bfloat16)
        y, ends = torch.empty_like(q), F.pad(lengths.cumsum(0), (1, 0)).int()
        PagedAttention.flash_attn_varlen_func(
            y.flatten(0, 1), q.flatten(0, 1), cache[:, layer, 0], cache[:, layer, 1],
            torch.arange(batch + 1, dtype=torch.int32) * tokens, ends, tokens, longest,
            scores.scale, True, table.contiguous(), None, kv_cache_dtype="fp8_e5m2",
        )  # fmt: skip
        return y.to(dtype)


def _is_causal(scores: Scores, keys: Pages, tokens: int) -> bool:
    """Whether this call's masks hide the future and nothing else, which is all that IPEX takes."""
    if scores.bias is not None or scores.soft_cap or scores.fill != -math.inf:
        return False
    every = torch.ones(keys.length, dtype=torch.bool)
    causal = torch.ops.qcompile.causal_mask(keys.lengths, tokens, every)
    seen = (every if scores.keep is None else scores.keep) & (causal if scores.from_end else True)
    return scores.causal == scores.from_end and bool((seen == causal).all())


KERNELS = [
    IpexInt4("ipex_{}", "cpu"),
    *(IpexInt8("ipex_{}", code_type) for code_type in (Int8(), Uint8())),
    IpexInt4("ipex_{}_xpu", "xpu"),
    IpexPagedAttention(),
]
