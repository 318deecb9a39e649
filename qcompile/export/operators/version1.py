"""The operators that exported programs of version 1 call: one fused step each.

Each takes its tensors as a list, and the rest of its arguments as JSON that refers to that list.
They are read into the steps of today's programs.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...kernels.interface import FLOATS
from ...kernels.registry import provider_for
from ...passes.graph.sites import Branch, Heads, Norm, Product, Scores, Stored
from ...program import eager
from ...program.steps.linear import Rounding
from ...program.values import View, require
from ...program.writer import Writer
from .library import operator

_RECORDS: dict[str, Any] = {
    record.__name__: record for record in (Branch, Heads, Norm, Product, Scores, Stored)
}
_DTYPES = {str(dtype): dtype for dtype in FLOATS}


def _decode(tensors: Sequence[Any], settings: str) -> Any:
    def revive(entry: dict[str, Any]) -> Any:
        if "record" in entry:
            return _RECORDS[entry.pop("record")](**entry)
        return tensors[entry["tensor"]] if "tensor" in entry else _DTYPES[entry["dtype"]]

    try:
        return json.loads(settings, object_hook=revive)
    except (LookupError, TypeError) as error:
        raise ValueError(f"the settings do not fit the tensors or this release: {error}") from None


def _linear_results(x: Any, norm: Norm | None, branches: Sequence[Branch]) -> list[tuple[Any, Any]]:
    """Each one's dtype and shape. The normalized input comes last."""
    results = [(b.dtype, (*x.shape[:-1], b.product.multiply.out_features)) for b in branches]
    return results if norm is None else [*results, (norm.dtype, x.shape)]


def _fake_linear(tensors: list[Tensor], settings: str) -> list[Tensor]:
    results = _linear_results(*_decode(tensors, settings))
    return [tensors[0].new_empty(shape, dtype=dtype) for dtype, shape in results]


def _write_linear(writer: Writer, tensors: Sequence[View], settings: str) -> list[View]:
    x, norm, branches = _decode(tensors, settings)
    stored = [p.multiply for b in branches for p in (b.product, b.gate) if p is not None]
    kinds = {(weight.format, weight.activation_scheme, weight.in_features) for weight in stored}
    require(len(kinds) == 1, f"fused layers must be alike, got {kinds}")
    format, scheme, inputs = kinds.pop()
    require(x.shape[-1:] == (inputs,), f"the input must have {inputs} channels, got {x.shape}")
    results = [writer.value("output", *result) for result in _linear_results(x, norm, branches)]
    writer.linear(Rounding(format, scheme), x, norm, branches, dict(enumerate(results)))
    return results


def _fake_attention(tensors: list[Tensor], settings: str) -> list[Tensor]:
    query, (_, value), _, dtype, _ = _decode(tensors, settings)
    batch, heads, tokens, _ = query.tensor.shape
    return [tensors[0].new_empty(batch, tokens, heads, value.tensor.shape[3], dtype=dtype)]


def _write_attention(writer: Writer, tensors: Sequence[View], settings: str) -> list[View]:
    query, keys, scores, dtype, format = _decode(tensors, settings)
    return eager.write_attention(writer, format == "int8", query, keys, scores, dtype)


def _define(name: str, fake: Callable[..., Any], write: eager.Write) -> None:
    @operator(f"{name}(Tensor[] tensors, str settings) -> Tensor[]", fake)
    def run(tensors: list[Tensor], settings: str) -> list[Tensor]:
        require(tensors, "a step needs tensors")
        return eager.run(provider_for(tensors[0].device), write, tensors, settings)


_define("fused_linear", _fake_linear, _write_linear)
_define("attention", _fake_attention, _write_attention)
