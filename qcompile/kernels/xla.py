"""torch_xla's kernels: Pallas on a TPU, and plain XLA operations on its other devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import pages, rotation
from ..formats.format import Quantized
from ..formats.groups import step_for
from ..formats.int8 import Int8
from ..passes.graph.sites import AttentionSite, Heads, Pages, Scores
from .interface import AttentionKernel, Device, Refusal, refuse_dtype, refuse_float_cache
from .libraries import load_operator, refuse_extension, refuse_library
from .quantized import SCHEMES, LibraryKernel

_PALLAS = "torch_xla.experimental.custom_kernel"
_LANES = 128
"""A head's channels must fill whole vectors of a TPU."""
_HIDDEN = -1e30
"""A padded key's score. It stays finite when the kernel scales it and adds its causal mask."""


def _refuse(device: Device, needs_tpu: bool) -> Refusal | None:
    if (refusal := refuse_extension(device, "torch_xla", "tpu")) is not None or not needs_tpu:
        return refusal
    if not device.name.startswith("TPU"):
        return Refusal(f"needs a TPU, got {device.name or 'no XLA device'}")
    return refuse_library(device, "jax", "0.6", "tpu")


class XlaInt8(LibraryKernel):
    device_type = "xla"
    prepares_on_host = True
    code_parts = 3

    def __init__(self, activation_scheme: str, on_tpu: bool) -> None:
        super().__init__("xla_{}" + "_tpu" * on_tpu, Int8(), activation_scheme)
        self.on_tpu = on_tpu
        self.wide_peak = math.inf if activation_scheme == "dynamic" else 0.0

    def is_supported(self, device: Device) -> Refusal | None:
        return _refuse(device, self.on_tpu)

    def load(self) -> None:
        self._operator()

    def _operator(self) -> Callable[..., Tensor]:
        if self.on_tpu:
            return load_operator(_PALLAS, "xla.quantized_matmul_int8")
        return load_operator("torch_xla.experimental.xla_quantized_matmul", "xla.quantized_matmul")

    def lay_out_codes(self, weight: Quantized) -> tuple[Tensor, ...]:
        return weight.codes, weight.scales.squeeze(1), rotation.matrix(weight.in_features)

    def multiply_codes(self, rows: Tensor, *parts: Any) -> Tensor:
        codes, scales, matrix = parts
        rows = rotation.rotate_by(matrix, rows)
        if self.activation_scheme != "dynamic":
            # In float32, because the Pallas kernel then sums in its input's dtype.
            return self._operator()(rows, codes, scales)
        # Its tuned block sizes are all for bfloat16, which is too coarse to be rounded once more.
        # So it gets the codes themselves, which bfloat16 holds and its own rounding keeps.
        steps = step_for(rows)
        rounded = (rows / steps).round().bfloat16()
        y = self._operator()(rounded, codes, scales, quantize_activation=True)
        # XLA's maximum drops NaN, which would leave a broken row finite.
        return y * torch.where(rows.isfinite().all(1, keepdim=True), steps, torch.nan)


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

    def attend(self, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype) -> Tensor | None:
        assert isinstance(keys, Pages)
        if scores.soft_cap:
            # The cap would lift a padded key's score too.
            return None
        # The kernel takes no float16.
        inner = dtype if dtype is torch.bfloat16 else torch.float32
        q = query.token_major(inner)
        batch, tokens, heads, size = q.shape
        page_size = keys.pages.shape[4]
        width = -(-keys.length // page_size)
        k, v = pages.read(*keys._replace(length=width * page_size, dtype=inner))
        if scores.keep is not None:
            # The kernel has no mask for padding, so one more channel sinks those keys' scores.
            hidden = F.pad(~scores.keep, (0, k.shape[2] - keys.length)).mT.expand(*k.shape[:3], 1)
            k = torch.cat([k, hidden.to(inner) * _HIDDEN], -1)
            q = F.pad(q, (0, 1), value=1)
        lanes = -(-q.shape[-1] // _LANES) * _LANES
        key_heads, group = _tiled_heads(k.shape[1], inner), heads // k.shape[1]
        q = _padded(q, key_heads * group, lanes)
        k, v = (_padded(x.transpose(1, 2), key_heads, lanes) for x in (k, v))
        combined = torch.stack([k, v], 3).reshape(batch * width, page_size, -1, lanes)
        numbers = functools.partial(torch.arange, dtype=torch.int32, device=q.device)
        y: Tensor = torch.ops.xla.ragged_paged_attention(
            q.flatten(0, 1), combined, keys.lengths, numbers(batch * width).view(batch, width),
            numbers(batch + 1) * tokens, numbers(batch, batch + 1), sm_scale=scores.scale,
            use_kernel=True,
        )  # fmt: skip
        y = y.view(q.shape)[..., :heads, :size].to(dtype)
        if scores.keep is None:
            return y.contiguous()
        sees_any = torch.ops.qcompile.causal_mask(keys.lengths, tokens, scores.keep).any(-1, True)
        return torch.where(sees_any.transpose(1, 2), y, 0)


def _tiled_heads(key_heads: int, dtype: torch.dtype) -> int:
    """The fewest key heads, from this many on, that the kernel takes.

    A token's keys and values must fill 1, 2, 4 or a multiple of 8 rows of 32-bit words.
    """
    rows_per_head = 2 * dtype.itemsize // 4
    rows = key_heads * rows_per_head
    tile = min(1 << (rows - 1).bit_length(), 8)
    return -(-rows // tile) * tile // rows_per_head


def _padded(x: Tensor, heads: int, channels: int) -> Tensor:
    """Fills a [batch, tokens, heads, size] tensor with zeros."""
    return F.pad(x, (0, channels - x.shape[3], 0, heads - x.shape[2]))


KERNELS = [
    *(XlaInt8(scheme, on_tpu) for scheme in SCHEMES for on_tpu in (True, False)),
    XlaPagedAttention(),
]
