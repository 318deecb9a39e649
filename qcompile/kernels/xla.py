"""torch_xla's kernels: Pallas on a TPU, and plain XLA operations on its other devices."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import pages, rotation
from ..formats.format import Quantized
from ..formats.int8 import Int8
from ..passes.graph.sites import AttentionSite, Heads, Pages, Scores
from .interface import AttentionKernel, Device, Refusal, refuse_dtype, refuse_float_cache
from .libraries import load_operator, refuse_extension, refuse_library
from .quantized import SCHEMES, LibraryKernel

_PALLAS = "torch_xla.experimental.custom_kernel"
_LANES = 128
"""A head's channels must fill whole vectors of a TPU."""


def _refuse(device: Device, needs_tpu: bool) -> Refusal | None:
    if (refusal := refuse_extension(device, "torch_xla", "tpu")) is not None or not needs_tpu:
        return refusal
    if not device.name.startswith("TPU"):
        return Refusal(f"needs a TPU, got {device.name or 'no XLA device'}")
    return refuse_library(device, "jax", "0.6", "tpu")


class XlaInt8(LibraryKernel):
    device_type = "xla"
    code_parts = 3

    def __init__(self, activation_scheme: str, on_tpu: bool) -> None:
        super().__init__("xla_{}" + "_tpu" * on_tpu, Int8(), activation_scheme)
        self.on_tpu = on_tpu
        self.wide_peak = math.inf if activation_scheme == "dynamic" else 0.0

    def is_supported(self, device: Device) -> Refusal | None:
        return _refuse(device, self.on_tpu)

    def load(self) -> None:
        self._operator()

    def _operator(self) -> Any:
        if self.on_tpu:
            return load_operator(_PALLAS, "xla.quantized_matmul_int8")
        return load_operator("torch_xla.experimental.xla_quantized_matmul", "xla.quantized_matmul")

    def prepare(self, weight: Tensor) -> tuple[Tensor, ...]:
        """On the host, as XLA would compile a program for each shape of weight."""
        return tuple(part.to(weight.device) for part in super().prepare(weight.cpu()))

    def lay_out_codes(self, weight: Quantized) -> tuple[Tensor, ...]:
        """With the rotation as a matrix, since a TPU multiplies far faster than it shuffles."""
        block = rotation.block_size(weight.codes.shape[1])
        matrix = rotation.rotate(torch.eye(block, device=weight.codes.device))
        return weight.codes, weight.scales.squeeze(1), matrix

    def multiply_codes(self, rows: Tensor, *parts: Any) -> Tensor:
        codes, scales, matrix = parts
        blocks = rotation.pad(rows.float()).reshape(-1, len(matrix))
        rows = (blocks @ matrix).reshape(-1, codes.shape[1])
        rounds = self.activation_scheme == "dynamic"
        y: Tensor = self._operator()(rows, codes, scales, quantize_activation=rounds)
        # XLA's maximum drops NaN, which would leave a broken row finite.
        return torch.where(rows.isfinite().all(1, keepdim=True), y, torch.nan) if rounds else y


class XlaPagedAttention(AttentionKernel):
    """`ragged_paged_attention` has one scale for a whole cache, so it gets the pages widened."""

    name = "xla_paged_attention_tpu"
    device_type = "xla"
    format = "float"

    def is_supported(self, device: Device) -> Refusal | None:
        return _refuse(device, needs_tpu=True)

    def can_implement(self, site: AttentionSite) -> Refusal | None:
        if site.masked:
            return Refusal("takes only a causal mask and padding")
        return refuse_float_cache(site) or refuse_dtype(site)

    def load(self) -> None:
        load_operator(_PALLAS, "xla.ragged_paged_attention")

    def attend(self, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype) -> Tensor:
        assert isinstance(keys, Pages)
        q = query.token_major(dtype)
        batch, tokens, heads, size = q.shape
        page_size = keys.pages.shape[4]
        width = -(-keys.length // page_size)
        k, v = pages.read(*keys._replace(length=width * page_size, dtype=dtype))
        if scores.keep is not None:
            # The kernel has no mask for padding, so one more channel sinks those keys' scores.
            hidden = F.pad(~scores.keep, (0, k.shape[2] - keys.length)).mT.expand(*k.shape[:3], 1)
            k = torch.cat([k, hidden.to(dtype) * (torch.finfo(dtype).min / 2)], -1)
            q = F.pad(q, (0, 1), value=1)
        lanes = -(-q.shape[-1] // _LANES) * _LANES
        q, k, v = (F.pad(x, (0, lanes - x.shape[-1])) for x in (q, k, v))
        combined = torch.stack([k, v], 2).flatten(1, 2).transpose(1, 2)
        numbers = functools.partial(torch.arange, dtype=torch.int32, device=q.device)
        y: Tensor = torch.ops.xla.ragged_paged_attention(
            q.flatten(0, 1), combined.reshape(batch * width, page_size, -1, lanes), keys.lengths,
            numbers(batch * width).view(batch, width), numbers(batch + 1) * tokens,
            numbers(batch, batch + 1), sm_scale=scores.scale, use_kernel=True,
        )  # fmt: skip
        y = y.view(batch, tokens, heads, lanes)[..., :size]
        if scores.keep is None:
            return y.contiguous()
        sees_any = torch.ops.qcompile.causal_mask(keys.lengths, tokens, scores.keep).any(-1, True)
        return torch.where(sees_any.transpose(1, 2), y, 0)


KERNELS = [
    *(XlaInt8(scheme, on_tpu) for scheme in SCHEMES for on_tpu in (True, False)),
    XlaPagedAttention(),
]
