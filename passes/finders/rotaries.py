"""Finds rotary position embeddings, and makes them `nodes.rotary`."""

from typing import Any

from torch.fx import Node

from ..graph import nodes
from ..graph.heads import put_token_major, token_major_source
from ..graph.patterns import Op, Rule, Var
from ..graph.spellings import viewed
from ..graph.values import broadcasts_to, columns_of, dtype, is_float, is_last_dim, shape

X, COS, SIN, LOW, HIGH, DIM = map(Var, ("x", "cos", "sin", "low", "high", "dim"))


def _rotate_halves(node: Node, x: Any, cos: Any, sin: Any, low: Any, high: Any, dim: Any) -> bool:
    if not all(map(is_float, (node, x, cos, sin, low, high))) or len(shape(x)) != 4:
        return False
    size = shape(x)[-1]
    if not isinstance(size, int) or size % 2 or not is_last_dim(dim, x):
        return False
    if (columns_of(low, x), columns_of(high, x)) != (range(size // 2), range(size // 2, size)):
        return False
    if not all(
        broadcasts_to(table, shape(x)) and shape(table)[-1:] == (size,) for table in (cos, sin)
    ):
        return False
    return put_token_major(node, nodes.rotary, nodes.Heads(x, cos, sin), dtype(node)) is not None


def _pass_the_rest(node: Node, turned: Any, rest: Any, dim: Any) -> bool:
    """Some models turn only the first channels of a head."""
    if not all(map(is_float, (node, turned, rest))) or not is_last_dim(dim, node):
        return False
    found, whole = token_major_source(turned), viewed(rest)
    if found is None or found[0].target is not nodes.rotary or whole is None:
        return False
    heads = found[0].args[0]
    assert isinstance(heads, nodes.Heads)
    size = shape(heads.cos)[-1]
    if (columns_of(heads.tensor, whole), columns_of(rest, whole)) != (
        range(size),
        range(size, shape(whole)[-1]),
    ):
        return False
    return (
        put_token_major(node, nodes.rotary, heads._replace(tensor=whole), dtype(node)) is not None
    )


_HALVES_SWAPPED = Op("cat", (Op("neg", HIGH), LOW), DIM)
RULES: list[Rule] = [
    (Op("add", Op("mul", X, COS), Op("mul", _HALVES_SWAPPED, SIN)), _rotate_halves),
    (Op("cat", (Var("turned"), Var("rest")), DIM), _pass_the_rest),
]
