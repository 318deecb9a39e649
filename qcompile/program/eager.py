"""Runs steps on real tensors, outside any graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..passes.graph.sites import Heads, Pages, Scores
from .checking import Checked
from .provider import REFERENCE, Provider
from .sizes import symbol
from .values import ProgramError, View, require
from .writer import Writer

Write = Callable[..., Sequence[Any]]
"""Gets a writer, and the arguments with views for their tensors. Returns the results' views."""


class Varying(NamedTuple):
    """An int that changes too often to write a program for each of its values."""

    value: int


class _Tensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def run(provider: Provider, write: Write, *arguments: Any) -> list[Tensor]:
    """Raises ProgramError if the arguments do not fit the steps that `write` makes of them."""
    tensors: list[Tensor] = []
    symbols: list[int] = []

    def signature(item: Any) -> Any:
        if isinstance(item, Tensor):
            tensors.append(item)
            return _Tensor(item.dtype, tuple(item.shape), item.stride())
        if not isinstance(item, Varying):
            return _map(signature, item)
        symbols.append(item.value)
        return Varying(len(symbols) - 1)

    checked, places = _plan(write, signature(arguments))
    if any(tensor.device != tensors[0].device for tensor in tensors):
        raise ProgramError(f"the tensors must share a device, got {[x.device for x in tensors]}")
    provider = provider if checked.check_sizes(tuple(symbols)) else REFERENCE
    return _load(provider, checked)(symbols, (), [tensors[place] for place in places])  # type: ignore[no-any-return]


def attention(
    provider: Provider, quantized: bool, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype
) -> Tensor:
    """As `passes.graph.nodes.attention`."""
    if isinstance(keys, Pages) and scores.bias is None and scores.keep is None:
        keys = keys._replace(length=Varying(keys.length))
    return run(provider, write_attention, quantized, query, keys, scores, dtype)[0]


def write_attention(
    writer: Writer, quantized: bool, query: Heads, keys: Any, scores: Scores, dtype: torch.dtype
) -> list[View]:
    tensors = [query.tensor, *(() if isinstance(keys, Pages) else (heads.tensor for heads in keys))]
    require(all(x.rank == 4 for x in tensors), "queries, keys and values must have 4 dimensions")
    sequences, heads, tokens, _ = query.tensor.shape
    y = writer.value("output", dtype, [sequences, tokens, heads, tensors[-1].shape[3]])
    writer.attention(quantized, query, keys, scores, y)
    return [y]


def _map(function: Callable[[Any], Any], item: Any) -> Any:
    if not isinstance(item, tuple | list):
        return item
    return item._make(map(function, item)) if hasattr(item, "_make") else tuple(map(function, item))


@functools.lru_cache(1024)
def _plan(write: Write, signature: tuple[Any, ...]) -> tuple[Checked, list[int]]:
    """The tensors are the program's weights, since their strides are in the signature."""
    writer, symbols = Writer(), []

    def operand(item: Any) -> Any:
        if isinstance(item, _Tensor):
            return writer.value("weight", *item)
        if isinstance(item, Varying):
            symbols.append(item)
            return symbol(item.value)
        return _map(operand, item)

    outputs = [view.value for view in write(writer, *operand(signature))]
    program, numbers = writer.program(writer.steps, outputs, len(symbols))
    return Checked(program), [numbers[place] for place in program.numbers("weight")]


@functools.lru_cache(1024)
def _load(provider: Provider, checked: Checked) -> Any:
    return provider.load(checked.program)(())
