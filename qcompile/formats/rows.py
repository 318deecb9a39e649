"""Output channels of quantized weights, taken apart and put together. No value changes."""

from collections.abc import Iterable

from torch import Tensor

from .format import Quantized

_BY_ROW = ("codes", "scales", "zeros", "minimums", "factors")


def select(weight: Quantized, rows: Tensor | slice) -> Quantized:
    parts = {name: x[rows] for name in _BY_ROW if (x := getattr(weight, name)) is not None}
    if (conditioning := weight.conditioning) is not None:
        parts["conditioning"] = conditioning._replace(loadings=conditioning.loadings[rows])
    return weight._replace(**parts)


def join(weights: Iterable[Quantized], count: int) -> Quantized:
    """Of one format, with `count` rows in all. Only one alone may have a conditioning."""
    whole, first = None, 0
    for weight in weights:
        if len(weight.codes) == count:
            return weight
        parts = {name: x for name in _BY_ROW if (x := getattr(weight, name)) is not None}
        empty = ((name, x.new_empty(count, x.shape[1])) for name, x in parts.items())
        whole = whole or weight._replace(**dict(empty))
        for name, part in parts.items():
            getattr(whole, name)[first : first + len(part)] = part
        first += len(weight.codes)
    assert whole is not None
    return whole


def cleared(weight: Quantized, rows: Tensor) -> Quantized:
    """With zeros for the values of the rows that a mask marks."""
    factors = {name: getattr(weight, name) for name in ("scales", "minimums")}
    parts = {name: x.masked_fill(rows[:, None], 0) for name, x in factors.items() if x is not None}
    if (conditioning := weight.conditioning) is not None:
        loadings = conditioning.loadings.masked_fill(rows[:, None], 0)
        parts["conditioning"] = conditioning._replace(loadings=loadings)
    return weight._replace(**parts)
