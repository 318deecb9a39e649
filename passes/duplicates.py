"""Computes once what a graph computes again and again, such as the mask of every layer."""

from torch.fx import Graph, Node

from .graph.editing import is_pure, replace_with_equal
from .graph.effects import Effects, written
from .graph.spellings import is_in_place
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
            replace_with_equal(node, twin)


def _is_overwritten(node: Node) -> bool:
    """As a temporary, which `Effects` does not count as a write."""
    return any(is_in_place(user) and user.args[:1] == (node,) for user in node.users)
