"""All that an expression can do. None of these calls a function that its operands name."""

import dataclasses
import gc
import itertools
import math
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor


def _namespace(value: object) -> Any:
    return object.__getattribute__(value, "__dict__")


def _class_namespace(kind: type) -> Any:
    """The dict behind the read-only view."""
    return gc.get_referents(vars(kind))[0]


def _keys(mapping: Any) -> tuple[Any, ...]:
    is_plain = isinstance(mapping, dict) and not isinstance(mapping, OrderedDict)
    return tuple(dict.keys(mapping) if is_plain else mapping.keys())


def _key_at(mapping: dict[Any, Any], index: int) -> Any:
    return next(itertools.islice(dict.keys(mapping), index, None))


def _contains(container: Any, key: object) -> bool:
    return dict.__contains__(container, key) if isinstance(container, dict) else key in container


def _frozen(items: Any) -> tuple[Any, ...]:
    return type(items), *items


def _tensor_kind(x: Tensor) -> tuple[Any, ...]:
    """Whether it was made in inference mode is left out, since no graph depends on that."""
    flags = x.requires_grad, x.is_nested, x.is_neg(), x.is_conj()
    return type(x), x.dtype, x.device, x.layout, x.ndim, *flags


def _tensor_layout(x: Tensor) -> tuple[Any, ...]:
    return *_tensor_kind(x), *x.shape, *x.stride()


def _new(kind: Any) -> Any:
    """An empty instance, for which none of the class's own code runs."""
    base = next(base for base in (OrderedDict, dict, object) if issubclass(kind, base))
    return base.__new__(kind)


def _set_attribute(target: object, name: str, value: object) -> None:
    _namespace(target)[name] = value


def _set_item(target: Any, key: object, value: object) -> None:
    (OrderedDict if isinstance(target, OrderedDict) else dict).__setitem__(target, key, value)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in "add sub mul floordiv truediv mod pow neg eq ne lt le gt ge not_".split()  # noqa: SIM905
    },
    "all": lambda *conditions: all(conditions),
    "any": lambda *conditions: any(conditions),
    "max": max,
    "min": min,
    "abs": abs,
    "int": int,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}

READS: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    "attribute": getattr,
    "own_attribute": object.__getattribute__,
    "has": hasattr,
    "item": operator.getitem,
    "dict_item": dict.__getitem__,
    "type": type,
    "namespace": _namespace,
    "class_namespace": _class_namespace,
    "fields": dataclasses.fields,
    "referent": weakref.ref.__call__,
    "length": len,
    "keys": _keys,
    "key_at": _key_at,
    "contains": _contains,
    "frozen": _frozen,
    "is": operator.is_,
    "distinct": lambda *values: len(set(map(id, values))) == len(values),
    "tensor_kind": _tensor_kind,
    "tensor_layout": _tensor_layout,
    "size": Tensor.size,
    "stride": Tensor.stride,
    "storage_offset": Tensor.storage_offset,
}

BUILDS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *pairs: dict(zip(pairs[::2], pairs[1::2], strict=True)),
    "slice": slice,
    "new": _new,
}

WRITES: dict[str, Callable[..., Any]] = {"set_attribute": _set_attribute, "set_item": _set_item}
"""The first operand is what they write to."""

OPERATIONS = READS | BUILDS | WRITES
