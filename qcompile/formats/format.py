"""The description of a quantized weight, and the weight itself as plain tensors."""

import re
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .conditioning import Conditioning
from .groups import in_groups, step_for
from .nibbles import join_nibbles, split_nibbles
from .rotation import block_size, pad, padded_size, rotate

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FACTOR_WIDTH = 256
"""The input channels that share the factors of their scales."""


@dataclass(frozen=True)
class CodeType:
    """A kind of number that weights are stored as. Each is one subclass, and a row of `table`.

    A subclass gives the traits that have no default, and `round_groups`.
    """

    name: ClassVar[str]
    """The first word of a format's string."""
    dtype: ClassVar[torch.dtype]
    """Of a tensor with one code to a byte."""
    label: ClassVar[str]
    """Its part of a kernel's name, with a `{}` for the activations' part."""
    weight_dtype: ClassVar[str]
    """The value of the option that stands for it."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other spellings of that value."""
    output_layer_dtype: ClassVar[str | None] = None
    """The `weight_dtype` that an output layer gets instead."""
    bits: ClassVar[int] = 8
    """From 4 to 8."""
    has_zeros: ClassVar[bool] = False
    """Whether each group has a zero point, of as many bits as a code."""
    factor_count: ClassVar[int] = 0
    """One if scales have factors. Two if groups also have a minimum, which has a factor too."""
    group_multiple: ClassVar[int] = 32
    rounds_finely: ClassVar[bool] = False
    """Whether a weight loses as little by rounding as its input does."""
    can_nest: ClassVar[bool] = False

    def choose_format(self, group_size: int | None, in_features: int) -> "Format":
        """What a float weight is rounded to. `group_size` is the option."""
        return Format(self, 0, torch.float32, "plain", conditioned=True)

    def check(self, format: "Format") -> None:
        """Raises ValueError for a format that these codes cannot have."""
        if format.group_size < 0 or format.group_size % self.group_multiple:
            raise ValueError(
                f"groups must be multiples of {self.group_multiple}, got {format.group_size}"
            )

    def refuse_channels(self, in_features: int) -> str | None:
        """Why a layer cannot have so many input channels."""
        return None

    def why_malformed(self, weight: "Quantized") -> str | None:
        """How a weight from a file breaks what its format promises."""
        return None

    def round_groups(
        self, groups: Tensor, format: "Format"
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes of float32 [rows, groups, width], and [rows, groups, 1] scales and zeros."""
        raise NotImplementedError

    def round_rows(self, weight: Tensor, format: "Format") -> "Quantized":
        """Each row on its own, with no conditioning."""
        values, in_features = format.to_code_basis(weight), weight.shape[1]
        groups = in_groups(values, format.group_width(in_features))
        codes, scales, zeros = self.round_groups(groups, format)
        return Quantized(
            format,
            in_features,
            codes.flatten(1)[:, : values.shape[1]].contiguous(),
            scales.squeeze(-1).to(format.scale_dtype),
            None if zeros is None else zeros.squeeze(-1),
        )

    def levels(self, codes: Tensor) -> Tensor:
        """What codes stand for, in float32, before zero points and scales."""
        return codes.float()

    def activation_span(self, format: "Format") -> int:
        """How many channels of an input share a scale in `round_spans`."""
        # Only a rotation keeps an outlier from taking the precision of a long span.
        return format.group_size if format.rotated and format.group_size in (64, 128) else 32

    def round_spans(self, spans: Tensor) -> tuple[Tensor, Tensor]:
        """An input's codes, and their scale along the last dimension."""
        steps = step_for(spans)
        return (spans * steps.reciprocal()).round(), steps

    def round_input(self, x: Tensor, weight: "Quantized", activation_scheme: str) -> Tensor:
        """The float32 values that multiply the columns of the codes."""
        x = weight.format.arrange(x, weight.order)
        if activation_scheme == "none":
            return x
        codes, steps = self.round_spans(in_groups(x, self.activation_span(weight.format)))
        return (codes.float() * steps).flatten(-2)[..., : x.shape[-1]]

    def join(self, values: Tensor, run: int = 1) -> Tensor:
        """Rows of codes or zero points, with no unused bits. See `join_nibbles` for `run`."""
        return join_nibbles(values, run) if self.bits == 4 else values

    def split(self, joined: Tensor, run: int = 1) -> Tensor:
        return split_nibbles(joined, run) if self.bits == 4 else joined

    def to_words(self, codes: Tensor) -> Tensor:
        """Arranges rows of codes, seen as uint8, as the 4-byte words of `packing`."""
        return self.join(codes, 4)

    def from_words(self, words: Tensor) -> Tensor:
        return self.split(words, 4)

    def trailer_size(self, groups: int) -> int:
        """The bytes to an output channel of `trailer`."""
        return -(-groups * self.bits // 8) if self.has_zeros else 0

    def trailer(self, weight: "Quantized") -> Tensor | None:
        """The last part of a panel in `packing`, by output channel."""
        return None if weight.zeros is None else self.join(weight.zeros)


@dataclass(frozen=True)
class Format:
    """What a weight's bits mean. Layers of one format can share their rounded input."""

    code_type: CodeType
    group_size: int
    """How many input channels share a scale: a multiple of 16 or 32, or 0 for all of them."""
    scale_dtype: torch.dtype
    channels: str
    """`plain`, `rotated`, or `ordered_` and a digest of the order."""
    conditioned: bool = False
    """Whether a weight may have a `Conditioning`. Each weight says for itself if it has."""
    nested: bool = False
    """Whether each row's values are int8 codes times one power of two. See `uint4`."""

    def __post_init__(self) -> None:
        if self.scale_dtype not in SCALE_DTYPES:
            raise ValueError(f"{self} has an unknown type of scale")
        if not re.fullmatch(r"plain|rotated|ordered_\w+", self.channels):
            raise ValueError(f"{self} has an unknown arrangement of channels")
        if self.conditioned and self.ordered:
            raise ValueError(f"ordered channels cannot be conditioned, got {self}")
        if self.nested and not (self.code_type.can_nest and self.rotated):
            raise ValueError(f"only rotated uint4 can be nested, got {self}")
        self.code_type.check(self)

    def __str__(self) -> str:
        scales = str(self.scale_dtype).removeprefix("torch.")
        return (
            f"{self.code_type.name},{self.group_size},{scales},{self.channels}"
            + ",conditioned" * self.conditioned
            + ",nested" * self.nested
        )

    @property
    def rotated(self) -> bool:
        return self.channels == "rotated"

    @property
    def ordered(self) -> bool:
        return self.channels.startswith("ordered")

    def group_width(self, in_features: int) -> int:
        """The last group may be shorter."""
        return min(self.group_size or padded_size(in_features), padded_size(in_features))

    def group_count(self, in_features: int) -> int:
        return -(-padded_size(in_features) // self.group_width(in_features))

    def extra_parts(self, in_features: int) -> dict[str, tuple[torch.dtype, int]]:
        """Which of a weight's `minimums` and `factors` there are, with their dtypes and widths."""
        count = self.code_type.factor_count
        minimums = {"minimums": (self.scale_dtype, self.group_count(in_features))}
        factors = {"factors": (torch.float32, count * -(-in_features // FACTOR_WIDTH))}
        return [{}, factors, minimums | factors][count]

    def to_code_basis(self, weight: Tensor) -> Tensor:
        """The float32 values that a weight's codes stand for."""
        if self.ordered:
            raise ValueError(f"only a checkpoint can give the order of channels for {self}")
        values = self.arrange(weight, None)
        return values / block_size(values.shape[-1]) if self.rotated else values

    def arrange(self, x: Tensor, order: Tensor | None) -> Tensor:
        """An input in float32, with its channels as those of the codes."""
        x = x if order is None else x[..., order]
        return rotate(x) if self.rotated else pad(x.float())


class Quantized(NamedTuple):
    """`(codes - zeros) * scales` by group, then rotated back or put back in order."""

    format: Format
    in_features: int
    codes: Tensor
    """[out_features, padded_size(in_features)], one to an element."""
    scales: Tensor
    """[out_features, groups]. A block's scale is repeated in each of its rows."""
    zeros: Tensor | None = None
    """uint8, shaped like `scales`."""
    order: Tensor | None = None
    """int32 [in_features]: column `j` of the codes multiplies input channel `order[j]`."""
    conditioning: Conditioning | None = None
    """With one, the codes stand for its remainder."""
    minimums: Tensor | None = None
    """Shaped like `scales`. Each is taken from its group's values."""
    factors: Tensor | None = None
    """float32. For each `FACTOR_WIDTH` inputs, that of the scales, then that of any minimums."""


class Layout(NamedTuple):
    """All that it takes to read a packed weight."""

    format: Format
    out_features: int
    in_features: int
