"""What a kernel needs to know about a place in a graph, and the operands that it gets there."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class LinearSite:
    """`x @ weight.T + bias`, with a weight of [out_features, in_features]."""

    kind: ClassVar[str] = "linear"

    in_features: int
    out_features: int
    input_dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype = torch.float32
    low_rank: bool = False
    """One of the two thin matrices of an adapter such as LoRA."""
    is_output_layer: bool = False
    """The layer that scores a vocabulary, which loses most from few bits."""
    format: str | None = None
    """The weight's format. Unless it is `stored` in one, selection takes it from the options."""
    stored: bool = False
    """Whether the model holds the weight as packed bytes, and has no float one."""
    experts: int = 0
    """How many such weights are stacked, each for its own run of rows. Zero for a plain layer."""
    groups: int = 0
    """Of a convolution's channels, and zero for any other layer. `in_features` counts the numbers
    in one group's patch."""
    is_depthwise: bool = False
    why_float: str | None = None
    """What the graph shows against rounding this convolution."""


@dataclass(frozen=True)
class AttentionSite:
    """Softmax attention over heads of these sizes."""

    kind: ClassVar[str] = "attention"

    head_size: int
    value_size: int
    input_dtype: torch.dtype = torch.float32
    cache_dtype: torch.dtype | None = None
    """The type of the pages, if the keys and values come from a paged cache."""
    masked: bool = False
    """Whether it hides other keys than padding and those after each query, counted from the end."""
    has_sinks: bool = False


Site = LinearSite | AttentionSite

Value = Any
"""A node while the graph is rewritten, and that node's value when it runs."""


class Norm(NamedTuple):
    """LayerNorm if `centered`, else RMSNorm, over the last dimension."""

    centered: bool
    epsilon: float
    dtype: torch.dtype
    weight: Value = None
    weight_offset: float = 0.0
    bias: Value = None


class Product(NamedTuple):
    """`x @ weight.T + bias`. Lowering may swap the weight for a constant and set `multiply`."""

    weight: Value
    bias: Value
    dtype: torch.dtype
    multiply: Value = None


class Stored(NamedTuple):
    """The `multiply` of a weight that is held as packed bytes."""

    format: str
    out_features: int
    in_features: int
    activation_scheme: str

    def __call__(self, x: Value, weight: Value, bias: Value) -> Value:
        return torch.ops.qcompile.quantized_linear(x, weight, bias, *self)


class Branch(NamedTuple):
    """`activation(product) * gate + residual`."""

    product: Product
    dtype: torch.dtype
    activation: str | None = None
    gate: Product | None = None
    residual: Value = None


class Taps(NamedTuple):
    """Where a convolution or a pooling reads along one dimension, and the padding at its ends."""

    count: int  # type: ignore[assignment]
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.count - 1) * self.dilation + 1


class BatchNorm(NamedTuple):
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, of which any part may be absent."""

    epsilon: float = 0.0
    mean: Value = None
    variance: Value = None
    weight: Value = None
    bias: Value = None


class Epilogue(NamedTuple):
    """`activation(batch_norm(convolution)) + residual`, and then ReLU if `rectified`."""

    batch_norm: BatchNorm | None = None
    activation: str | None = None
    residual: Value = None
    rectified: bool = False


class Heads(NamedTuple):
    """A [batch, heads, tokens, size] tensor, with its rotary embedding still to be applied."""

    tensor: Value
    cos: Value = None
    sin: Value = None
    interleaved: bool = False
    """Whether a channel pairs with its neighbour, or with the one half a table further."""

    def rotated(self) -> torch.Tensor:
        x: torch.Tensor = self.tensor
        if self.cos is None:
            return x
        part, rest = x[..., : self.cos.shape[-1]], x[..., self.cos.shape[-1] :]
        if self.interleaved:
            partners = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
        else:
            low, high = part.chunk(2, -1)
            partners = torch.cat([-high, low], -1)
        return torch.cat([part * self.cos + partners * self.sin, rest], -1)

    def token_major(self, dtype: torch.dtype) -> torch.Tensor:
        """Rotated, as [batch, tokens, heads, size]."""
        return self.rotated().transpose(1, 2).to(dtype).contiguous()


class Pages(NamedTuple):
    """The arguments of `torch.ops.qcompile.cache_read`."""

    pages: Value
    scales: Value
    block_table: Value
    lengths: Value
    layer: int
    length: Value
    dtype: torch.dtype


class Scores(NamedTuple):
    """`where(keep, cap(scale * q @ k.T) + bias, fill)`. `causal` hides keys past the query."""

    scale: float
    soft_cap: float = 0.0
    bias: Value = None
    keep: Value = None
    fill: float = -math.inf
    causal: bool = False
    from_end: bool = False
    """Whether `causal` lines the last query up with the last key, or the first with the first."""
    nan_if_empty: bool = False
    """Whether a row of -inf gives NaN, as softmax does, rather than zero."""
    sinks: Value = None
    """For each head, the score of one more key, whose value is zero."""
    window: tuple[Value, Value] | None = None
    """Narrows `keep`: query i sees the keys from `i + window[0]` to `i + window[1]`."""
