"""Attention, rotary embeddings and the paged cache.

Every tensor of heads, and every mask, is seen as [sequences, heads, tokens, size].
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from ...formats import pages as paged
from ...passes.graph import nodes
from ..sizes import Size, product
from ..values import FLOATS, Result, Table, View, Wanted, expect, require
from .step import Filled, Step

MOST_KEYS = 2**31 - 64
"""Native code counts keys in the lanes of int32 vectors."""

LONGEST_CHAIN = 17
"""Up to so many queries to a sequence, native attention gives each the bits that it gets alone."""


@dataclass(frozen=True)
class Heads:
    """With tables, the first channels of each head still need their rotary embedding."""

    tensor: View
    cos: View | None = None
    sin: View | None = None
    interleaved: bool = False

    def check(self, name: str, shape: list[Size | None]) -> None:
        expect(name, self.tensor, shape)
        require((self.cos is None) == (self.sin is None), "a rotary embedding has two tables")
        if self.cos is not None:
            *leading, size = self.tensor.shape
            expect("a rotary table", self.cos, [*leading, None])
            expect("a rotary table", self.sin, self.cos.shape)
            turned = self.cos.shape[3]
            fits = type(turned) is type(size) is int and turned % 2 == 0 and turned <= size
            require(fits, f"cannot rotate {turned} of {size} channels")

    def node(self) -> nodes.Heads:
        return nodes.Heads(**vars(self))


@dataclass(frozen=True)
class DenseKeys:
    key: Heads
    value: Heads


@dataclass(frozen=True)
class Pages:
    """One layer of a cache that `formats.pages` describes. `lengths` counts the new tokens too."""

    pages: Table
    scales: Table | None
    table: View
    lengths: View
    layer: int

    def check(self, sequences: Size) -> tuple[Size, Size]:
        """Returns the count and the size of the heads."""
        shape, dtypes = [None, None, 2, None, None, None], (*FLOATS, *paged.DTYPES.values())
        expect("pages", self.pages, shape, dtypes, dense_from=1)
        _, layers, _, heads, tokens, size = self.pages.shape
        require(
            type(tokens) is type(layers) is int and tokens % 16 == 0 and 0 <= self.layer < layers,
            f"pages must hold a multiple of 16 tokens and have layer {self.layer}",
        )
        is_float = self.pages.dtype in FLOATS
        require((self.scales is None) == is_float, "8-bit pages need scales, and others take none")
        expect("scales", self.scales, self.pages.shape[:-1], [torch.float32], dense_from=1)
        expect("block_table", self.table, [sequences, None], [torch.int32], dense_from=0)
        expect("lengths", self.lengths, [sequences], [torch.int32])
        return heads, size

    def arguments(self: Filled, fewest_tokens: int) -> tuple[Any, ...]:
        paged.check_table(self.pages, self.table, self.lengths, fewest_tokens)
        return tuple(vars(self).values())


@dataclass(frozen=True)
class Window:
    """Query i sees the keys from `i + first` to `i + last`. None is no limit."""

    first: Size | None
    last: Size | None


@dataclass(frozen=True)
class Masking:
    """A score outside `keep` or `window` becomes `fill`. `causal` keys do not exist at all."""

    bias: View | None
    keep: View | None
    window: Window | None
    fill: float
    causal: Literal["no", "from_start", "from_end"]
    nan_if_empty: bool


@dataclass(frozen=True)
class Attention(Step):
    """As `passes.graph.nodes.attention`. Consecutive query heads share a key head."""

    query: Heads
    keys: DenseKeys | Pages
    key_length: Size
    masking: Masking
    scale: float
    soft_cap: float
    sinks: Table | None
    quantized: bool
    """Whether the query-key product may run in int8."""
    output: Result
    wanted: Wanted = None

    def check(self) -> None:
        self.query.check("the query", [None] * 4)
        sequences, heads, tokens, size = self.query.tensor.shape
        if isinstance(self.keys, Pages):
            key_heads, value_size = self.keys.check(sequences)
            require(value_size == size, f"the pages' heads must have {size} channels")
        else:
            self.keys.key.check("the key", [sequences, None, self.key_length, size])
            self.keys.value.check("the value", [*self.keys.key.tensor.shape[:3], None])
            _, key_heads, _, value_size = self.keys.value.tensor.shape
        shared = type(heads) is type(key_heads) is int and heads % key_heads == 0
        require(shared, f"{heads} query heads cannot share {key_heads} key heads")
        scores = sequences, heads, tokens, self.key_length
        expect("a mask", self.masking.bias, scores)
        expect("a mask", self.masking.keep, scores, [torch.bool])
        expect("the sinks", self.sinks, [heads])
        expect("the result", self.output, [sequences, heads, tokens, value_size])
        expect("the wanted queries", self.wanted, [sequences, tokens], [torch.bool])

    def bounds(self) -> dict[Size, str]:
        ending = self.output.shape[2] if self.masking.causal == "from_end" else 0
        return {
            self.key_length - ending: "the queries are more than the keys that they end",
            MOST_KEYS - self.key_length: f"attention takes at most {MOST_KEYS} keys",
        }

    def compute(self: Filled) -> None:
        masking, keys = self.masking, self.keys
        from_end, tokens = masking.causal == "from_end", self.output.shape[2]
        if isinstance(keys, Pages):
            source: Any = nodes.Pages(
                *keys.arguments(tokens * from_end), self.key_length, torch.float32
            )  # type: ignore[call-arg]
        else:
            source = keys.key.node(), keys.value.node()
        window = masking.window and (masking.window.first, masking.window.last)
        scores = nodes.Scores(
            self.scale, self.soft_cap, masking.bias, masking.keep, masking.fill,
            masking.causal != "no", from_end, masking.nan_if_empty, self.sinks, window,
        )  # fmt: skip
        y = nodes.attention(self.query.node(), source, scores, torch.float32)
        self.output.copy_(y.transpose(1, 2))

    def multiplications(self) -> Size:
        channels = self.query.tensor.shape[3] + self.output.shape[3]
        return product([*self.output.shape[:3], self.key_length, channels])


@dataclass(frozen=True)
class Rotary(Step):
    input: Heads
    output: Result

    def check(self) -> None:
        self.input.check("the input", [None] * 4)
        expect("the result", self.output, self.input.tensor.shape)

    def compute(self: Filled) -> None:
        self.output.copy_(self.input.node().rotated())


@dataclass(frozen=True)
class Append(Step):
    """Writes keys and values as each sequence's last tokens, into pages that it alone holds."""

    key: Heads
    value: Heads
    pages: Pages

    def check(self) -> None:
        self.key.check("key", [None] * 4)
        heads, size = self.pages.check(self.key.tensor.shape[0])
        self.key.check("key", [None, heads, None, size])
        self.value.check("value", list(self.key.tensor.shape))

    def compute(self: Filled) -> None:
        key, value = (heads.node().rotated() for heads in (self.key, self.value))
        paged.append(*self.pages.arguments(key.shape[2]), key, value)  # type: ignore[call-arg]
