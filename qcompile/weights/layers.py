"""Layers that hold a packed weight and no float one."""

import copy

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
    return isinstance(module, PackedLayer)


class PackedLayer(nn.Module):
    """Its `weight` is the bytes of `formats.packing`. Layers given one parameter are tied."""

    weight: Tensor
    like: Tensor
    """Has the dtype that a float weight would have. In a buffer, it follows `model.to(dtype)`."""

    def __init__(self, packed: Tensor, layout: Layout, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        packing.check_packed(packed[0] if packed.dim() == 3 else packed, layout)
        self.format = str(layout.format)
        self.out_features, self.in_features = layout.out_features, layout.in_features
        is_shared = isinstance(packed, nn.Parameter)
        self.weight = packed if is_shared else nn.Parameter(packed, requires_grad=False)
        self.register_buffer("like", packed.new_empty(0, dtype=dtype), persistent=False)

    @property
    def layout(self) -> Layout:
        return Layout(parse_format(self.format), self.out_features, self.in_features)

    def dequantize(self) -> Tensor:
        """The float32 weight of [out_features, in_features]."""
        return self._values(self.weight, None)

    def extra_repr(self) -> str:
        return f"{self.out_features} x {self.in_features}, format={self.format}"

    def _values(self, packed: Tensor, rows: Tensor | None) -> Tensor:
        values: Tensor = torch.ops.qcompile.dequantize(
            packed, rows, self.format, self.out_features, self.in_features
        )
        return values


class QuantizedLinear(PackedLayer, nn.Linear):
    """An `nn.Linear`, so that peft adapts it."""

    def __init__(
        self,
        packed: Tensor,
        layout: Layout,
        bias: nn.Parameter | None = None,
        activation_scheme: str = "dynamic",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(packed, layout, dtype)
        self.activation_scheme = activation_scheme
        self.register_parameter("bias", bias)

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


class QuantizedEmbedding(PackedLayer, nn.Embedding):
    """Stands in for an embedding that `tables.as_table` accepts, and keeps its attributes."""

    def __init__(
        self,
        packed: Tensor,
        layout: Layout,
        original: nn.Module,
        factor: float | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`factor` multiplies the rows: a number, or the name of a buffer of `original`."""
        super().__init__(packed, layout, dtype)
        self.factor = factor
        shell = copy.deepcopy(original, {id(original.weight): None})
        self._shell = (shell,)  # In a tuple, it is no submodule.
        for name, value in vars(shell).items():
            if not name.startswith("_") and not hasattr(self, name):
                setattr(self, name, value)
        for name, buffer in shell.named_buffers(recurse=False):
            self.register_buffer(name, buffer, persistent=name in shell.state_dict())

    def in_float(self, weight: nn.Parameter) -> nn.Module:
        """An embedding of the original class."""
        layer = copy.deepcopy(self._shell[0])
        layer.weight = weight
        for name, _ in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, self.get_buffer(name))
        return layer

    def forward(self, input: Tensor) -> Tensor:
        rows = self._values(self.weight, input).to(self.like.dtype)
        if isinstance(self.factor, str):
            factor: Tensor = getattr(self, self.factor)
            return rows * factor.to(rows.dtype)
        return rows if self.factor is None else rows * self.factor


class QuantizedStack(PackedLayer):
    """Stands in for a parameter that stacks one matrix for each of an MoE's experts."""

    def __init__(
        self, packed: Tensor, layout: Layout, activation_scheme: str, dtype: torch.dtype
    ) -> None:
        super().__init__(packed, layout, dtype)
        self.activation_scheme = activation_scheme

    def forward(self, input: Tensor, ends: Tensor) -> Tensor:
        """Expert i takes the rows of `input` up to `ends[i]`."""
        y: Tensor = torch.ops.qcompile.quantized_experts(
            input, self.weight, ends,
            self.format, self.out_features, self.in_features, self.activation_scheme,
        )  # fmt: skip
        return y

    def dequantize(self) -> Tensor:
        """The float32 weights of [experts, out_features, in_features]."""
        return torch.stack([self._values(expert, None) for expert in self.weight])

    def extra_repr(self) -> str:
        return f"{len(self.weight)} x {super().extra_repr()}"
