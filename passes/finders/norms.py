"""Finds LayerNorm and RMSNorm, whole or spelled out, and makes them `nodes.norm`."""

import functools
from typing import Any

import torch
from torch.fx import Node

from ..graph import nodes
from ..graph.editing import emit, replace, substitute
from ..graph.patterns import Op, Rule, Var
from ..graph.spellings import call, uncast
from ..graph.values import (
    dtype,
    example,
    is_contiguous,
    is_float,
    is_last_dim,
    is_token_major,
    number,
    shape,
)

X, DIM, EPSILON, WEIGHT, BIAS, SIZE = map(Var, ("x", "dim", "epsilon", "weight", "bias", "size"))


def _is_vector(value: Any, x: Node) -> bool:
    return is_float(value) and shape(value) == shape(x)[-1:]


def _make_norm(
    node: Node, x: Any, centered: bool, epsilon: Any, weight: Any = None, bias: Any = None
) -> bool:
    epsilon = number(epsilon)
    if (
        not is_float(x)
        or not is_float(node)
        or epsilon is None
        or not isinstance(shape(x)[-1], int)
    ):
        return False
    if shape(x)[-1] == 0 or not all(
        value is None or _is_vector(value, x) for value in (weight, bias)
    ):
        return False
    return _put_norm(node, x, nodes.Norm(centered, epsilon, dtype(node), weight, 0.0, bias))


def _put_norm(node: Node, x: Node, spec: nodes.Norm) -> bool:
    if is_contiguous(node):
        substitute(node, nodes.norm, x, spec)
    elif len(shape(node)) == 4 and is_token_major(node):
        value = example(node).transpose(1, 2)
        norm = emit(node, nodes.norm, emit(node, "transpose", x, 1, 2), spec, value=value)
        replace(node, emit(node, "transpose", norm, 1, 2, value=example(node)))
    else:
        return False
    return True


def _whole(node: Node, x: Any, size: Any, epsilon: Any, centered: bool, **affine: Any) -> bool:
    if not isinstance(size, tuple | list) or len(size) != 1 or not is_float(x):
        return False
    if epsilon is None:
        # What the default means for 16-bit types has changed between releases of torch.
        if dtype(node) is not torch.float32:
            return False
        epsilon = torch.finfo(torch.float32).eps
    return _make_norm(node, x, centered, epsilon, **affine)


def _spelled_out(node: Node, x: Any, dim: Any, epsilon: Any, centered: bool) -> bool:
    return is_float(x) and is_last_dim(dim, x) and _make_norm(node, x, centered, epsilon)


def _inner_norm(value: Any, node: Node) -> tuple[Node, nodes.Norm] | None:
    """The input and settings of the norm that `value` is, if `node` is all that uses it."""
    transposed = call(value).name == "transpose" and len(shape(value)) == 4
    norm = call(value).args[0] if transposed else value
    if (
        getattr(norm, "target", None) is not nodes.norm
        or len(norm.users) > 1
        or len(value.users) > 1
    ):
        return None
    x, spec = norm.args
    if transposed:
        if call(x).name != "transpose" or x.args[1:] != (1, 2) or value.args[1:] != (1, 2):
            return None
        x = x.args[0]
    return (x, spec) if is_float(node) else None


def _scale(node: Node, x: Any, weight: Any, offset: Any = 0.0) -> bool:
    found, offset = _inner_norm(x, node), number(offset)
    if found is None or offset is None or not _is_vector(weight, x):
        return False
    source, spec = found
    if spec.weight is not None or spec.bias is not None:
        return False
    return _put_norm(
        node, source, spec._replace(weight=weight, weight_offset=offset, dtype=dtype(node))
    )


def _shift(node: Node, x: Any, bias: Any) -> bool:
    found = _inner_norm(x, node)
    if found is None or found[1].bias is not None or not _is_vector(bias, x):
        return False
    return _put_norm(node, found[0], found[1]._replace(bias=bias, dtype=dtype(node)))


def _convert(node: Node, x: Any) -> bool:
    found = _inner_norm(x, node) if uncast(node) is not node else None
    return found is not None and _put_norm(node, found[0], found[1]._replace(dtype=dtype(node)))


def _spelled_out_rules(deviation: object, centered: bool) -> list[Rule]:
    rules: list[Rule] = []
    rewrite = functools.partial(_spelled_out, centered=centered)
    for square in (Op("pow", deviation, 2), Op("mul", deviation, deviation)):
        variance = Op("add", Op("mean", square, DIM, True), EPSILON)
        rules += [
            (Op("mul", deviation, Op("rsqrt", variance)), rewrite),
            (Op("mul", deviation, Op("pow", variance, -0.5)), rewrite),
            (Op("div", deviation, Op("sqrt", variance)), rewrite),
        ]
    return rules


RULES: list[Rule] = [
    (Op("layer_norm", X, SIZE, WEIGHT, BIAS, EPSILON), functools.partial(_whole, centered=True)),
    (Op("rms_norm", X, SIZE, WEIGHT, EPSILON), functools.partial(_whole, centered=False)),
    *_spelled_out_rules(Op("sub", X, Op("mean", X, DIM, True)), centered=True),
    *_spelled_out_rules(X, centered=False),
    (Op("mul", X, Op("add", WEIGHT, Var("offset"))), _scale),
    (Op("mul", X, WEIGHT), _scale),
    (Op("add", X, BIAS), _shift),
    (Op("cast", X), _convert),
]
