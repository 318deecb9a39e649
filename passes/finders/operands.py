"""Looks back from attention's operands, through the steps that its kernel can take in."""

from collections.abc import Callable

from torch.fx import Node

from ..graph import nodes
from ..graph.editing import evaluate
from ..graph.heads import token_major_source
from ..graph.spellings import call, uncast, viewed
from ..graph.values import all_equal, dtype, equal, has_strides, shape, strides
from .scores import scaled

Reachable = Callable[[Node], bool]
"""Whether a node would give the same value if it were computed where the attention is."""


def uncopied(node: Node, reachable: Reachable) -> Node:
    while call(node).name == "copy" or uncast(node) is not node:
        if not reachable(node):
            break
        node = call(node).args[0]
    return node


def unscaled(node: Node, before: Node, reachable: Reachable) -> tuple[Node, float]:
    """A tensor and a factor whose product is `node`, even if the heads were split afterwards."""
    views = [node]
    while call(views[-1]).name in ("reshape", "transpose") and (source := viewed(views[-1])):
        views.append(source)
    product = scaled(whole := views.pop())
    if product is None or product[1] <= 0 or not all(map(reachable, (whole, *views))):
        return node, 1.0
    source = product[0]
    if views and not (dtype(source) is dtype(whole) and has_strides(source, strides(whole))):
        return node, 1.0
    for view in reversed(views):
        with before.graph.inserting_before(before):
            copy = before.graph.node_copy(view)
        copy.replace_input_with(whole, source)
        evaluate(copy)
        whole, source = view, copy
    return source, product[1]


def unrepeated(node: Node, reachable: Reachable) -> Node:
    """The tensor whose heads `node` repeats for grouped queries, or else `node`."""
    name, args = call(node)
    batch, _, tokens, size = shape(node)
    if name == "repeat_interleave" and args[2] in (1, -3) and isinstance(args[1], int):
        return args[0] if reachable(node) else node
    if (
        name != "reshape"
        or call(args[0]).name != "expand"
        or len(shape(args[0])) != 5
        or not reachable(node)
    ):
        return node
    expanded = args[0]
    source = viewed(viewed(expanded) or expanded)
    if (
        source is None
        or len(shape(source)) != 4
        or not all_equal(shape(source), (batch, shape(expanded)[1], tokens, size))
    ):
        return node
    steps = strides(source)
    repeats = all_equal(shape(expanded)[3:], (tokens, size)) and has_strides(
        expanded, (*steps[:2], 0, *steps[2:])
    )
    return source if repeats and equal(shape(expanded)[0], batch) else node


def as_pages(key: Node, value: Node, reachable: Reachable) -> nodes.Pages | None:
    if call(key).name != "getitem" or call(value).name != "getitem":
        return None
    read = call(key).args[0]
    if call(read).name != "cache_read" or (key.args, value.args) != ((read, 0), (read, 1)):
        return None
    return nodes.Pages(*call(read).args) if all(map(reachable, (read, key, value))) else None


def as_heads(node: Node, reachable: Reachable) -> nodes.Heads:
    """Takes in the rotary embedding, unless something else needs its result too."""
    rotary, passed = token_major_source(node) or (node, [])
    if rotary.target is nodes.rotary and all(
        len(x.users) <= 1 and reachable(x) for x in (rotary, *passed)
    ):
        heads = rotary.args[0]
        assert isinstance(heads, nodes.Heads)
        return heads
    return nodes.Heads(node)
