"""Finds attention sinks: one more score for each head, whose weight the softmax then drops."""

from typing import Any, NamedTuple

from torch.fx import Node

from ..graph.editing import sole_user
from ..graph.spellings import call, viewed
from ..graph.values import equal, has_strides, is_float, is_last_dim, offset, shape, strides


class Sinks(NamedTuple):
    scores: Node
    sinks: Node
    """[batch, heads, tokens, 1], the same for each sequence and token."""
    weights: Node
    covered: list[Node]


def sinks_around(softmax: Node) -> Sinks | None:
    joined, covered = call(softmax).args[0], [softmax]
    if (peaks := _peaks_subtracted(joined)) is not None:
        joined, covered = call(joined).args[0], [*covered, joined, *peaks]
    name, args = call(joined)
    weights = sole_user(softmax)
    if name != "cat" or len(args[0]) != 2 or not all(map(is_float, (*args[0], weights))):
        return None
    assert weights is not None
    scores, sinks = args[0]
    if len(shape(sinks)) != 4 or shape(sinks)[3] != 1 or not is_last_dim(args[1], joined):
        return None
    drops_the_last = (
        viewed(weights) is softmax
        and shape(weights) == shape(scores)
        and equal(offset(weights), offset(softmax))
        and has_strides(weights, strides(softmax))
    )
    by_head = has_strides(sinks, (0, strides(sinks)[1], 0, 0))
    is_closed = all(user in covered for user in joined.users)
    return (
        Sinks(scores, sinks, weights, [*covered, joined])
        if drops_the_last and by_head and is_closed
        else None
    )


def _peaks_subtracted(node: Node) -> list[Node] | None:
    """The nodes that find each row's maximum, if `node` is the rows less that."""
    name, args = call(node)
    if name != "sub" or not is_float(args[1]):
        return None
    found: list[Any] = [args[1]]
    if call(args[1]).name == "getitem" and args[1].args[1] == 0:
        found.append(args[1].args[0])
    reduction, (source, dim, keeps, *_) = (
        call(found[-1]).name,
        (*call(found[-1]).args, None, None, None),
    )
    is_peak = (
        reduction in ("max", "amax") and source is args[0] and keeps and is_last_dim(dim, source)
    )
    return found if is_peak and all(len(x.users) == 1 for x in (node, *found)) else None
