"""Removes what only hides structure from the later passes."""

import torch
from torch.fx import Graph, Node

from .graph.editing import emit, erase, erase_unused, replace, replace_with_equal
from .graph.sizes import Sizes
from .graph.spellings import VIEWS, call, spelling, viewed
from .graph.values import (
    all_equal,
    dtype,
    equal,
    example,
    expression,
    has_strides,
    is_tensor,
    number,
    offset,
    shape,
    storage,
    strides,
)


def simplify(graph: Graph) -> None:
    _detach_numbers(graph)
    views: dict[object, Node] = {}
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    anchor = first_call.prev
    for node in list(graph.nodes):
        if node.meta.get("erased") or not is_tensor(node):
            continue
        name, args = call(node)
        if name and _is_identity(node):
            replace_with_equal(node, args[0])
        elif name == "cat" and len(parts := [x for x in args[0] if not _is_blank(x)]) == 1:
            if dtype(parts[0]) is dtype(node):
                _copy_instead(node, parts[0])
        elif (source := viewed(node)) is not None:
            if (origin := viewed(source)) is not None and _lies_alike(origin, node):
                replace(node, origin)
                continue
            geometry = source, shape(node), strides(node), offset(node)
            if (twin := views.setdefault(geometry, node)) is not node and not twin.meta.get(
                "erased"
            ):
                replace(node, twin)
    _hoist_weight_views(graph, anchor)


def _detach_numbers(graph: Graph) -> None:
    """Makes `x.size(0)` and its like constants, or functions of the inputs alone."""
    sizes = Sizes(graph)
    for node in list(graph.nodes):
        value = example(node)
        if node.op == "placeholder" or node.meta.get("erased") or not node.users:
            continue
        if isinstance(value, torch.SymFloat) and number(node) is not None:
            _use_instead(node, number(node))
        elif isinstance(value, torch.SymInt) and sizes.from_inputs(expression(value)):
            _use_instead(node, sizes.node(expression(value)))
    for node in list(graph.nodes):
        if not node.users and not node.meta.get("erased") and spelling(node) in ("size", "item"):
            erase(node)


def _use_instead(node: Node, value: Node | float | None) -> None:
    def swap(argument: Node) -> Node | float | None:
        return value if argument is node else argument

    for user in list(node.users):
        user.args = torch.fx.map_arg(user.args, swap)
        user.kwargs = torch.fx.map_arg(user.kwargs, swap)
    erase_unused([node])


def _is_identity(node: Node) -> bool:
    name, args = call(node)
    source = args[0]
    if not is_tensor(source):
        return False
    if name == "dropout":
        return args[2] is False or number(args[1]) == 0
    return name in (*VIEWS, "cast", "copy") and _lies_alike(source, node)


def _lies_alike(source: Node, node: Node) -> bool:
    return (
        storage(source) is storage(node)
        and all_equal(shape(source), shape(node))
        and has_strides(node, strides(source))
        and equal(offset(source), offset(node))
    )


def _is_blank(node: Node) -> bool:
    """The empty tensor that a new cache starts from."""
    return is_tensor(node) and shape(node) == (0,)


def _copy_instead(cat: Node, source: Node) -> None:
    copy = emit(cat, "clone", source, value=example(cat))
    copy.kwargs = {"memory_format": torch.contiguous_format}
    replace(cat, copy)


def _hoist_weight_views(graph: Graph, anchor: Node) -> None:
    """Views read no data, and at the top they are in reach of any fused node."""
    hoisted = {node for node in graph.find_nodes(op="placeholder") if node.meta.get("weight")}
    for node in list(graph.nodes):
        is_view = viewed(node) is not None or call(node).name == "slice"
        if is_view and all(source in hoisted for source in node.all_input_nodes):
            if anchor.next is not node:
                anchor.append(node)
            anchor = node
            hoisted.add(node)
