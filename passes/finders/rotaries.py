"""Finds rotary position embeddings, and makes them `nodes.rotary`."""

import functools
from typing import Any

import torch
from torch.fx import Node

from ..graph import nodes
from ..graph.editing import emit, erase_unused, replace
from ..graph.heads import put_token_major, token_major_source, transposed
from ..graph.patterns import Op, Rule, Var
from ..graph.spellings import viewed
from ..graph.values import (
    all_equal,
    broadcasts_to,
    columns_of,
    dtype,
    example,
    is_contiguous,
    is_float,
    is_last_dim,
    shape,
)

X, COS, SIN, FIRST, SECOND, DIM = map(Var, ("x", "cos", "sin", "first", "second", "dim"))


def _pairs_up(x: Any, first: Any, second: Any, interleaved: bool) -> bool:
    """Whether these are the two channels of each of a head's pairs."""
    if not all(map(is_float, (x, first, second))) or len(shape(x)) != 4:
        return False
    if not isinstance(size := shape(x)[-1], int) or size % 2:
        return False
    neighbours, halves = (
        (range(0, size, 2), range(1, size, 2)),
        (range(size // 2), range(size // 2, size)),
    )
    return (columns_of(first, x), columns_of(second, x)) == (neighbours if interleaved else halves)


def _fit(x: Node, *tables: Any) -> bool:
    return all(
        is_float(table) and broadcasts_to(table, shape(x)) and shape(table)[-1:] == shape(x)[-1:]
        for table in tables
    )


def _put_rotary(node: Node, x: Node, cos: Node, sin: Node, interleaved: bool) -> bool:
    tables = shape(cos), shape(sin)
    heads_come_third = shape(x)[2] != 1 and all(len(t) == 4 and t[2] == 1 for t in tables)
    if not (heads_come_third and is_contiguous(node)):
        heads = nodes.Heads(x, cos, sin, interleaved)
        return put_token_major(node, nodes.rotary, heads, dtype(node)) is not None
    x, cos, sin = (emit(node, "transpose", y, 1, 2) for y in (x, cos, sin))
    heads = nodes.Heads(x, cos, sin, interleaved)
    replace(node, emit(node, nodes.rotary, heads, dtype(node), value=example(node)))
    return True


def _swapped(
    node: Node, x: Any, cos: Any, sin: Any, first: Any, second: Any, dim: Any, interleaved: bool
) -> bool:
    """`x * cos + swapped(x) * sin`. Stacking adds a dimension, which the product has lost again."""
    is_last = dim in (-1, 4) if interleaved else is_float(x) and is_last_dim(dim, x)
    fits = (
        is_float(node)
        and is_last
        and _pairs_up(x, first, second, interleaved)
        and _fit(x, cos, sin)
    )
    return fits and all_equal(shape(node), shape(x)) and _put_rotary(node, x, cos, sin, interleaved)


def _by_halves(node: Node, cos: Any, sin: Any, first: Any, second: Any, dim: Any) -> bool:
    """Each half is computed on its own, from tables of half the size."""
    x: Any = viewed(first) if is_float(first) else None
    if not (is_float(node) and _pairs_up(x, first, second, False) and is_last_dim(dim, x)):
        return False
    if not _fit(first, cos, sin):
        return False
    cos, sin = (emit(node, torch.cat, [table, table], -1) for table in (cos, sin))
    is_put = _put_rotary(node, x, cos, sin, False)
    erase_unused([cos, sin])
    return is_put


def _pass_the_rest(node: Node, turned: Any, rest: Any, dim: Any) -> bool:
    """Some models rotate only the first channels of a head."""
    if not all(map(is_float, (node, turned, rest))) or not is_last_dim(dim, node):
        return False
    is_token_major = turned.target is nodes.rotary
    found, whole = (turned, []) if is_token_major else token_major_source(turned), viewed(rest)
    if found is None or found[0].target is not nodes.rotary or whole is None:
        return False
    heads = found[0].args[0]
    assert isinstance(heads, nodes.Heads)
    size = shape(heads.cos)[-1]
    part = transposed(heads.tensor, 1, 2) if is_token_major else heads.tensor
    columns = part and columns_of(part, whole), columns_of(rest, whole)
    if columns != (range(size), range(size, shape(whole)[-1])):
        return False
    if not is_token_major:
        return (
            put_token_major(node, nodes.rotary, heads._replace(tensor=whole), dtype(node))
            is not None
        )
    if is_contiguous(node):
        heads = heads._replace(tensor=emit(node, "transpose", whole, 1, 2))
        replace(node, emit(node, nodes.rotary, heads, dtype(node), value=example(node)))
    return bool(node.meta.get("erased"))


def _with_partners(partners: Op, interleaved: bool) -> Rule:
    pattern = Op("add", Op("mul", X, COS), Op("mul", partners, SIN))
    return pattern, functools.partial(_swapped, interleaved=interleaved)


_PARTNERS = Op("neg", SECOND), FIRST
_LOW = Op("sub", Op("mul", FIRST, COS), Op("mul", SECOND, SIN))
_HIGH = Op("add", Op("mul", SECOND, COS), Op("mul", FIRST, SIN))
RULES: list[Rule] = [
    _with_partners(Op("cat", _PARTNERS, DIM), interleaved=False),
    _with_partners(Op("reshape", Op("stack", _PARTNERS, DIM)), interleaved=True),
    (Op("cat", (_LOW, _HIGH), DIM), _by_halves),
    (Op("cat", (Var("turned"), Var("rest")), DIM), _pass_the_rest),
]
