"""torch_xla's kernels: Pallas on a TPU, and plain XLA operations on its other devices."""

import math
from typing import Any

import torch
from torch import Tensor

from ..formats import pages, rotation
from ..formats.format import Quantized
from ..passes import nodes
from ..passes.sites import AttentionSite, Heads, Pages, Scores
from .interface import Device, Kernel, Refusal, refuse_dtype, refuse_float_cache
from .libraries import load_operator, refuse_extension, refuse_library
from .quantized import SCHEMES, QuantizedKernel

_PALLAS = "torch_xla.experimental.custom_kernel"


def _refuse(device: Device, needs_tpu: bool) -> Refusal | None:
    if (refusal := refuse_extension(device, "torch_xla", "tpu")) is not None or not needs_tpu:
        return refusal
    if not device.name.startswith("TPU"):
        return Refusal(f"needs a TPU, got {device.name or 'no XLA device'}")
    return refuse_library(device, "jax", "0.6", "tpu")


class XlaInt8(QuantizedKernel):
    device_type = "xla"

    def __init__(self, activation_scheme: str, on_tpu: bool) -> None:
        super().__init__("xla_{}" + "_tpu" * on_tpu, "int8", activation_scheme)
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

    def lay_out(self, weight: Quantized) -> tuple[Tensor, ...]:
        """With the rotation as a matrix, since a TPU multiplies far faster than it shuffles."""
        block = rotation.block_size(weight.codes.shape[1])
        matrix = rotation.rotate(torch.eye(block, device=weight.codes.device))
        return weight.codes, weight.scales.squeeze(1), matrix

    def __call__(self, x: Tensor, constant: tuple[Tensor, ...], bias: Tensor | None) -> Tensor:
        codes, scales, matrix = constant
        blocks = rotation.pad(x.float()).reshape(-1, len(matrix))
        rows = (blocks @ matrix).reshape(-1, codes.shape[1])
        rounds = self.activation_scheme == "dynamic"
        y: Tensor = self._operator()(rows, codes, scales, quantize_activation=rounds)
        # XLA's maximum drops NaN, which would leave a broken row finite.
        y = torch.where(rows.isfinite().all(1, keepdim=True), y, torch.nan) if rounds else y
        return (y if bias is None else y + bias).reshape(*x.shape[:-1], len(codes))


class XlaPagedAttention(Kernel):
    """`ragged_paged_attention` has one scale for a whole cache, so it gets the pages widened."""

    kind = "attention"
    device_type = "xla"
    format = "float"

    def __init__(self, on_tpu: bool) -> None:
        self.name, self.on_tpu = "xla_paged_attention" + "_tpu" * on_tpu, on_tpu

    def is_supported(self, device: Device) -> Refusal | None:
        return _refuse(device, self.on_tpu)

    def can_implement(self, site: AttentionSite) -> Refusal | None:
        if site.masked:
            return Refusal("takes only a causal mask")
        if self.on_tpu and site.head_size % 128:
            return Refusal(f"needs heads of a multiple of 128 channels, got {site.head_size}")
        return refuse_float_cache(site) or refuse_dtype(site)

    def load(self) -> None:
        load_operator(_PALLAS, "xla.ragged_paged_attention")

    def attend(self, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype) -> Tensor:
        assert isinstance(keys, Pages)
        q = nodes.rotary(query, dtype)
        batch, tokens, heads, size = q.shape
        page_size = keys.pages.shape[4]
        width = -(-keys.length // page_size)
        pair = pages.read(*keys._replace(length=width * page_size, dtype=dtype))
        combined = torch.stack(pair, 2).flatten(1, 2).transpose(1, 2)
        table, starts, count = (
            torch.tensor(numbers, dtype=torch.int32).to(q.device)
            for numbers in (range(batch * width), range(0, batch * tokens + 1, tokens), [batch])
        )
        y: Tensor = torch.ops.xla.ragged_paged_attention(
            q.reshape(-1, heads, size), combined.reshape(batch * width, page_size, -1, size),
            keys.lengths, table.view(batch, width), starts, count, sm_scale=scores.scale,
            soft_cap=scores.soft_cap or None, use_kernel=self.on_tpu,
        )  # fmt: skip
        return y.view(q.shape)


KERNELS = [
    *(XlaInt8(scheme, on_tpu) for scheme in SCHEMES for on_tpu in (True, False)),
    *(XlaPagedAttention(on_tpu) for on_tpu in (True, False)),
]
