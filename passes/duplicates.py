"""Computes once what a graph computes again and again, such as the mask of every layer."""

from torch.fx import Graph, Node

from .graph.editing import erase, evaluate, is_pure
from .graph.effects import Effects, written
from .graph.spellings import is_in_place, is_view_of
from .graph.values import is_tensor, storage


def merge_duplicates(graph: Graph, effects: Effects) -> None:
    # Whoever gets a tensor may write to it, so those that leave the known operators stay apart.
    leaving = effects.memory(
        source
        for node in graph.nodes
        if node.op == "output" or written(node) is None
        for source in node.all_input_nodes
    )
    first: dict[tuple[object, str], Node] = {}
    for node in list(graph.nodes):
        if node.meta.get("erased") or not is_tensor(node) or not is_pure(node) or is_in_place(node):
            continue
        is_changed = effects.is_written(node) or _is_overwritten(node)
        if is_changed or storage(node) in leaving:
            continue
        key = node.target, repr((node.args, node.kwargs))
        twin = first.get(key)
        if twin is None or twin.meta.get("erased") or not effects.can_move([node], twin):
            first[key] = node
        else:
            views = [user for user in node.users if is_view_of(user, node)]
            node.replace_all_uses_with(twin)
            erase(node)
            _evaluate_again(views)


def _evaluate_again(views: list[Node]) -> None:
    """Their examples still lie in the storage of the node that the twin replaced."""
    for view in views:
        further = [user for user in view.users if is_view_of(user, view)]
        evaluate(view)
        _evaluate_again(further)


def _is_overwritten(node: Node) -> bool:
    """As a temporary, which `Effects` does not count as a write."""
    return any(is_in_place(user) and user.args[:1] == (node,) for user in node.users)
