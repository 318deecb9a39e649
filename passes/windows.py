"""Reads a causal or sliding mask as a window of keys, so that it need never be materialized.

Models build such masks by comparing the positions of queries and keys. Whatever else a mask is made
of, such as padding, stays a tensor.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from .finders.scores import scalar
from .graph import nodes
from .graph.editing import emit, erase_unused
from .graph.effects import Effects
from .graph.sizes import Sizes
from .graph.spellings import call, viewed
from .graph.values import (
    Size,
    dtype,
    equal,
    example,
    expression,
    is_float,
    is_tensor,
    offset,
    shape,
)

# A score plus this rounds to this, in float32 and in bfloat16, so adding it is filling with it.
_ABSORBING = -1e30
_QUERY, _KEY = sympy.symbols("query key", integer=True)


class _Limit(NamedTuple):
    """The first or the last key that a query sees, counted from the query."""

    is_last: bool
    distance: Size


def find_windows(graph: Graph, sites: Iterable[Node]) -> None:
    """Rewrites these attention nodes, whose kernels take windows."""
    effects, sizes = Effects(graph), Sizes(graph)
    read: dict[tuple[Node, bool], tuple[Any, Any] | None] = {}
    for node in sites:
        given: Any = node.args[2]
        mask, scores = (given.keep, given) if given.keep is not None else _as_selection(given)
        if mask is None or scores.causal:
            continue
        passed = [*_ancestors(mask), *filter(None, [given.bias, scores.bias])]
        if any(map(effects.is_written, passed)) or not effects.can_move(
            [mask], node, "qcompile.cache_append"
        ):
            continue
        if (key := (mask, shape(node)[1] == 1)) not in read:
            read[key] = _split(*key, sizes)
        if (found := read[key]) is not None:
            sources = node.all_input_nodes
            node.update_arg(2, scores._replace(window=found[0], keep=found[1]))
            erase_unused(sources)


def _ancestors(node: Node) -> Iterator[Node]:
    """A mask, and the masks and positions that it is made of."""
    pending, seen = [node], {node}
    while pending:
        yield (node := pending.pop())
        sources = {x for x in node.all_input_nodes if is_tensor(x) and x.op != "placeholder"} - seen
        seen |= sources
        pending += [x for x in sources if not dtype(x).is_floating_point]


def _as_selection(scores: nodes.Scores) -> tuple[Node | None, nodes.Scores]:
    """A term `where(mask, 0, lowest)` in the bias keeps what the mask keeps."""
    name, terms = call(_unexpanded(scores.bias))
    is_sum = name == "add" and all(is_float(x) and dtype(x) is dtype(scores.bias) for x in terms)
    for term, rest in (terms, terms[::-1]) if is_sum else [(scores.bias, None)]:
        name, args = call(_unexpanded(term))
        fill = scalar(args[2]) if name == "where" and scalar(args[1]) == 0 else None
        if fill is not None and fill <= _ABSORBING and dtype(term) is not torch.float16:
            return args[0], scores._replace(bias=rest, fill=fill)
    return None, scores


def _unexpanded(node: Any) -> Any:
    return _unexpanded(call(node).args[0]) if call(node).name == "expand" else node


def _factors(mask: Node) -> list[Node]:
    name, args = call(mask := _unexpanded(mask))
    if name == "and" and all(is_tensor(x) and dtype(x) is torch.bool for x in args):
        return [factor for x in args for factor in _factors(x)]
    return [] if (name, args) == ("fill", (1,)) else [mask]


def _split(mask: Node, is_one_query: bool, sizes: Sizes) -> tuple[Any, Node | None] | None:
    """The window, and the mask that is left. None if there is nothing to gain."""
    window: dict[bool, Size] = {}
    others, factors = [], _factors(mask)
    for factor in factors:
        limits = _limits(factor, is_one_query)
        if limits is None or any(
            side in window or not sizes.from_inputs(distance) for side, distance in limits
        ):
            others.append(factor)
        else:
            window.update(limits)
    if len(others) == len(factors):
        return None
    ends = tuple(sizes.node(window[side]) if side in window else None for side in (False, True))
    both = functools.partial(emit, mask.next, operator.and_)
    return ends if window else None, functools.reduce(both, others) if others else None


def _limits(factor: Node, is_one_query: bool) -> list[_Limit] | None:
    name, args = call(factor)
    if name not in ("lt", "le", "gt", "ge"):
        return None
    low, high = args if name in ("lt", "le") else args[::-1]
    signs = (1, -1) if call(low).name == "abs" else (1,)
    low, high = _position(call(low).args[0] if len(signs) == 2 else low), _position(high)
    if low is None or high is None:
        return None
    limits = []
    for sign in signs:
        # The factor holds where this is not negative.
        slack = sympy.expand(high - sign * low - int(name in ("lt", "gt")))
        by_key, by_query = slack.coeff(_KEY), slack.coeff(_QUERY)
        constant = slack.subs({_KEY: 0, _QUERY: 0})
        if by_key in (1, -1) and (by_query == -by_key or (is_one_query and by_query == 0)):
            limits.append(_Limit(by_key == -1, -by_key * constant))
        elif not all(part.is_nonnegative for part in (by_key, by_query, constant)):
            return None
    return limits


def _position(value: Any) -> Any:
    """An integer, or a tensor of them, as a sum of its last two indices and a constant."""
    if not is_tensor(value):
        known = example(value) if isinstance(value, Node) else value
        return sympy.sympify(expression(known)) if type(known) in (int, torch.SymInt) else None
    if dtype(value) is not torch.int64:
        return None
    name, args = call(value)
    if name == "arange" and len(args) in (1, 2):
        start = _position(args[0] if len(args) == 2 and not is_tensor(args[0]) else 0)
        return (
            None
            if start is None or any(map(is_tensor, args))
            else start + _KEY * int(shape(value) != (1,))
        )
    if name in ("add", "sub"):
        a, b = map(_position, args)
        return None if a is None or b is None else a + b if name == "add" else a - b
    source = viewed(value)
    if source is None or (inner := _position(source)) is None:
        return None
    return inner if name == "expand" else _moved(inner, source, value)


def _moved(position: Any, source: Node, view: Node) -> Any:
    """For a view that puts a vector along another dimension."""
    long = [
        [dim - len(shape(x)) for dim, n in enumerate(shape(x)) if n != 1] for x in (source, view)
    ]
    same = equal(math.prod(shape(source)), math.prod(shape(view))) and equal(
        offset(source), offset(view)
    )
    if not same or len(long[0]) != len(long[1]) or len(long[0]) > 1:
        return None
    if not long[0] or min(long[0][0], long[1][0]) < -2:
        return None if long[0] else position
    return position.subs((_QUERY, _KEY)[long[0][0]], (_QUERY, _KEY)[long[1][0]])
