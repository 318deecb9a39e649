"""Tells the passes what each node writes to, by running it again on its fake arguments."""

import types
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ..passes.graph.editing import compute
from ..passes.graph.effects import arguments
from ..passes.graph.spellings import UNKNOWN, VIEWS, call, spelling
from ..passes.graph.values import (
    SYMBOLIC,
    example,
    expression,
    is_tensor,
    offset,
    shape,
    storage,
    strides,
)
from ..torch_internals.writes import WriteLog, declares_a_write, replaying

_PLAIN = (type(None), int, float, str, torch.dtype, torch.device, torch.memory_format, *SYMBOLIC)


def mark_writes(graph: Graph) -> None:
    """Sets `meta["writes"]` and `meta["reshapes"]`, as `passes.graph.effects` reads them."""
    tried: dict[object, dict[str, Any]] = {}
    for node in filter(_may_write, graph.nodes):
        if (kind := _kind_of_call(node)) not in tried:
            tried[kind] = _trial(node)
        node.meta |= tried[kind]


def _kind_of_call(node: Node) -> object:
    """All that a trial can depend on, which each layer of a model repeats."""
    storages: dict[object, int] = {}

    def describe(x: Any) -> object:
        if not is_tensor(x):
            known = example(x) if isinstance(x, Node) else x
            # Any other argument, such as a tensor subclass, is like no other.
            return repr(expression(known)) if isinstance(known, _PLAIN) else id(x)
        tensor, memory = example(x), storages.setdefault(storage(x), len(storages))
        kind = tensor.dtype, tensor.device, tensor.requires_grad
        return *kind, shape(x), strides(x), offset(x), memory

    nesting = repr(map_aggregate((node.args, node.kwargs), lambda _: None))
    return node.target, nesting, *map(describe, arguments(node))


def _trial(node: Node) -> dict[str, Any]:
    tensors = {i: x for i, x in enumerate(arguments(node)) if is_tensor(x)}
    any_tensor = example(next(iter(tensors.values())))
    try:
        with replaying(any_tensor), torch.no_grad(), WriteLog() as log:
            compute(node)
    except (RuntimeError, IndexError, ValueError):
        # A call that cannot be repeated, such as one that reads a value, may write to any.
        return {"writes": list(tensors)}
    # A call may reshape a tensor that it made itself, as adaptive pooling does.
    names = (log.reshaped.get(storage(x)) for x in tensors.values())
    return {
        "writes": [i for i, x in tensors.items() if storage(x) in log.storages],
        "reshapes": next(filter(None, names), None),
    }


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
