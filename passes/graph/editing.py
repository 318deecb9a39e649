"""Adding, replacing and removing nodes while keeping each one's example value."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from . import nodes
from .effects import written
from .spellings import UNKNOWN, call, is_view_of
from .values import SYMBOLIC, example, storage


def compute(node: Node) -> Any:
    """Runs a node on its inputs' example values."""
    args, kwargs = map_arg((node.args, node.kwargs), example)
    assert isinstance(args, tuple)
    assert isinstance(kwargs, dict)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def evaluate(node: Node) -> None:
    """Gives a new node its example value."""
    node.meta["example_value"] = compute(node)


def emit(before: Node, target: str | Callable[..., Any], *args: Any, value: Any = None) -> Node:
    """Adds a call of a tensor method or a function. `value` is its example, if that is known."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args
        )
    if value is None:
        evaluate(node)
    else:
        node.meta["example_value"] = value
    return node


def add_input(graph: Graph, name: str) -> Node:
    """After all the others."""
    with graph.inserting_after(graph.find_nodes(op="placeholder", sort=False)[-1]):
        return graph.placeholder(name)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused([old])


def replace_with_equal(old: Node, new: Node) -> None:
    """For a node whose value and strides another has, perhaps in other memory."""
    views = [] if storage(old) is storage(new) else _views_of(old)
    old.replace_all_uses_with(new)
    erase(old)
    _evaluate_again(views)


def _views_of(node: Node) -> list[Node]:
    return [user for user in node.users if is_view_of(user, node)]


def _evaluate_again(views: list[Node]) -> None:
    """Their examples still lie in the storage of the node that was replaced."""
    for view in views:
        further = _views_of(view)
        evaluate(view)
        _evaluate_again(further)


def substitute(old: Node, target: Callable[..., Any], *args: Any) -> Node:
    """Replaces a node with a call that gives the same value, laid out the same way."""
    new = emit(old, target, *args, value=example(old))
    old.replace_all_uses_with(new)
    erase(old)
    return new


def erase(node: Node) -> None:
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    node.meta["erased"] = True
    erase_unused(sources)


def erase_unused(candidates: Iterable[Node]) -> None:
    for node in candidates:
        if not node.users and not node.meta.get("erased") and is_pure(node):
            erase(node)


def is_pure(node: Node) -> bool:
    """Whether a node is known to do nothing but give its value. Unknown ones may be random."""
    if node.op not in ("call_function", "call_method") or written(node) != []:
        return False
    if node.target in nodes.CANONICAL or node.target is operator.getitem:
        return True
    found = call(node)
    if found is UNKNOWN:
        return isinstance(example(node), (*SYMBOLIC, torch.Size))
    return found.name != "dropout" and not (found.name == "sdpa" and found.args[4])


def copy_graph(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """A copy to rewrite, and each node's counterpart in it."""
    copy = Graph()
    copies: dict[Node, Node] = {}
    copy.output(copy.graph_copy(graph, copies))
    return copy, copies


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
