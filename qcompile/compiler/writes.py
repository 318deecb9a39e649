"""Tells the passes what each node writes to, by running it again on its fake arguments."""

import types

import torch
from torch.fx import Graph, Node

from ..passes.graph.editing import compute
from ..passes.graph.effects import arguments
from ..passes.graph.spellings import UNKNOWN, VIEWS, call, spelling
from ..passes.graph.values import example, is_tensor, storage
from ..torch_internals.writes import WriteLog, declares_a_write, replaying


def mark_writes(graph: Graph) -> None:
    """Sets `meta["writes"]` and `meta["reshapes"]`, as `passes.graph.effects` reads them."""
    for node in filter(_may_write, graph.nodes):
        tensors = {i: x for i, x in enumerate(arguments(node)) if is_tensor(x)}
        any_tensor = example(next(iter(tensors.values())))
        try:
            with replaying(any_tensor), torch.no_grad(), WriteLog() as log:
                compute(node)
        except (RuntimeError, IndexError, ValueError):
            # A call that cannot be repeated, such as one that reads a value, may write to any.
            node.meta["writes"] = list(tensors)
            continue
        node.meta["writes"] = [i for i, x in tensors.items() if storage(x) in log.storages]
        # A call may reshape a tensor that it made itself, as adaptive pooling does.
        names = (log.reshaped.get(storage(x)) for x in tensors.values())
        node.meta["reshapes"] = next(filter(None, names), None)


def _may_write(node: Node) -> bool:
    """A builtin that the passes know, and that gives a new tensor or a view, needs no trial."""
    tensors = list(filter(is_tensor, node.all_input_nodes))
    if spelling(node) in (None, "size", "item") or not tensors:
        return False
    found = call(node)
    if found is UNKNOWN or isinstance(node.target, types.FunctionType) or "out" in node.kwargs:
        return True
    returns_argument = is_tensor(node) and storage(node) in map(storage, tensors)
    return declares_a_write(node.target) or (returns_argument and found.name not in VIEWS)
