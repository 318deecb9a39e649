"""Layers that hold a packed weight and no float one."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats import packing
from ..formats.format import Layout
from ..formats.table import parse_format
from .linear_layers import as_linear_layer


def float_matrix(module: nn.Module) -> Tensor | None:
    """The weight as [out_features, in_features], if a module does nothing but multiply by it."""
    layer = as_linear_layer(module)
    return layer.matrix if layer is not None and layer.is_plain else None


def is_packed(module: object) -> bool:
    return isinstance(module, QuantizedLinear | QuantizedEmbedding)


class QuantizedLinear(nn.Linear):
    """An `nn.Linear`, so that peft adapts it. Its `weight` is the bytes of `formats.packing`."""

    def __init__(
        self,
        packed: Tensor,
        layout: Layout,
        bias: nn.Parameter | None = None,
        activation_scheme: str = "dynamic",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        nn.Module.__init__(self)
        packing.check_packed(packed, layout)
        self.format = str(layout.format)
        self.out_features, self.in_features = layout.out_features, layout.in_features
        self.activation_scheme = activation_scheme
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.register_parameter("bias", bias)
        # The dtype that a float weight would have. In a buffer, it follows `model.to(dtype)`.
        self.like: Tensor
        self.register_buffer("like", packed.new_empty(0, dtype=dtype), persistent=False)

    @property
    def layout(self) -> Layout:
        return Layout(parse_format(self.format), self.out_features, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        y: Tensor = torch.ops.qcompile.quantized_linear(
            input, self.weight, self.bias,
            self.format, self.out_features, self.in_features, self.activation_scheme,
        )  # fmt: skip
        return y

    @property
    def W_q(self) -> Tensor:
        """peft reads a layer that has this attribute through `dequantize`, as DoRA must."""
        return self.weight

    def dequantize(self) -> Tensor:
        """The float32 weight of [out_features, in_features]."""
        weight: Tensor = torch.ops.qcompile.dequantize(
            self.weight, None, self.format, self.out_features, self.in_features
        )
        return weight

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"


class QuantizedEmbedding(nn.Embedding):
    """An embedding that is tied to a `QuantizedLinear`, and reads its rows."""

    def __init__(self, tied: QuantizedLinear, padding_idx: Any = None) -> None:
        nn.Module.__init__(self)
        self.format = tied.format
        self.num_embeddings, self.embedding_dim = tied.out_features, tied.in_features
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        self.weight = tied.weight
        self.like: Tensor
        self.register_buffer("like", tied.like.clone(), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        rows: Tensor = torch.ops.qcompile.dequantize(
            self.weight, input, self.format, self.num_embeddings, self.embedding_dim
        )
        return rows.to(self.like.dtype)

    def dequantize(self) -> Tensor:
        """The float32 table."""
        table: Tensor = torch.ops.qcompile.dequantize(
            self.weight, None, self.format, self.num_embeddings, self.embedding_dim
        )
        return table

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"
