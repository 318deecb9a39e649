"""Which nodes write to which tensors. The graph is not functional, so rewrites must ask."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from . import nodes
from .spellings import is_in_place, overwrites_temporary, spelling
from .values import SYMBOLIC, example, is_tensor, storage

_INPUTS = "the caller's tensors, which may overlap"


def arguments(node: Node) -> list[Any]:
    """All of a call's arguments, those inside lists too. `meta["writes"]` has positions in this."""
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return found


def written(node: Node) -> list[Node] | None:
    """The tensors that a node overwrites, or None if it may do anything, as a mode switch does."""
    if node.op in ("placeholder", "get_attr", "output") or node.target in nodes.CANONICAL:
        return []
    if spelling(node) is None:
        return [] if isinstance(example(node), (*SYMBOLIC, torch.Size)) else None
    # A subclass or a sparse tensor may share memory with others in ways that no storage shows.
    if any(isinstance(example(x), torch.Tensor) and not is_tensor(x) for x in node.all_input_nodes):
        return None
    if not is_in_place(node) or overwrites_temporary(node):
        return []
    return [arguments(node)[position] for position in node.meta["writes"]]


def reshapes_in_place(graph: Graph) -> str | None:
    """Names an operator that changes a tensor's shape, and with it the shapes recorded earlier."""
    return next(filter(None, (node.meta.get("reshapes") for node in graph.nodes)), None)


class Effects:
    """The writes in a graph. Rewrites never add one, so this stays valid."""

    def __init__(self, graph: Graph) -> None:
        inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
        self._inputs = {storage(node) for node in inputs if not node.meta.get("weight")}
        self._writes = {
            node: None if tensors is None else self.memory(tensors)
            for node in graph.nodes
            if (tensors := written(node)) != []
        }

    def memory(self, values: Iterable[object]) -> set[object]:
        storages = map(storage, filter(is_tensor, values))
        return {_INPUTS if found in self._inputs else found for found in storages}

    def has_effect(self, node: Node) -> bool:
        return node in self._writes

    def is_written(self, node: Node) -> bool:
        memory = self.memory([node])
        return any(writes and writes & memory for writes in self._writes.values())

    def can_move(self, moved: Iterable[Node], to: Node, harmless: str = "") -> bool:
        """Whether computing these nodes at `to` instead reads and gives the same values.

        `harmless` names an operator that is known to write elsewhere.
        """
        if not self._writes:
            return True
        for node in moved:
            first, last = sorted((node, to))
            memory = self.memory([node, *node.all_input_nodes])
            for writer, writes in self._writes.items():
                clashes = first < writer < last and (writes is None or writes & memory)
                if clashes and spelling(writer) != harmless:
                    return False
        return True
