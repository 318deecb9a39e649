"""Which nodes write to which tensors. The graph is not functional, so rewrites must ask."""

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from . import nodes
from .spellings import KNOWN_READERS, is_in_place, overwrites_temporary, spelling
from .values import SYMBOLIC, example, is_tensor, storage

_INPUTS = "the caller's tensors, which may overlap"
_HIDDEN_WRITES = frozenset({"batch_norm", "instance_norm"})
_RESHAPES_IN_PLACE = frozenset({
    "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_",
    "resize_", "resize_as_", "as_strided_", "set_",
})  # fmt: skip


def written(node: Node) -> list[Node] | None:
    """The tensors that a node overwrites, or None if it may do anything, as a mode switch does."""
    if node.op in ("placeholder", "get_attr", "output") or node.target in nodes.CANONICAL:
        return []
    word = spelling(node)
    if word is None:
        return [] if isinstance(example(node), (*SYMBOLIC, torch.Size)) else None
    tensors = list(filter(is_tensor, node.all_input_nodes))
    if word == "qcompile.cache_append":
        return list(filter(is_tensor, node.args[:2]))
    if is_in_place(node):
        return (
            [] if overwrites_temporary(node) else tensors if word.startswith("_") else tensors[:1]
        )
    is_foreign = "." in word and word not in KNOWN_READERS
    renormalizes = word == "embedding" and (node.kwargs.get("max_norm") or any(node.args[3:4]))
    return (
        tensors
        if is_foreign or renormalizes or "out" in node.kwargs or word in _HIDDEN_WRITES
        else []
    )


def reshapes_in_place(graph: Graph) -> str | None:
    """Names an operator that changes a tensor's shape, and with it the shapes recorded earlier."""
    return next((word for word in map(spelling, graph.nodes) if word in _RESHAPES_IN_PLACE), None)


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
