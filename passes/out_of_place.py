"""Makes in-place arithmetic ordinary, where the tensor has no other name that could tell."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from .graph.effects import written
from .graph.spellings import call, is_in_place, overwrites_temporary, spelled_call
from .graph.twins import is_channels_last
from .graph.values import dtype, is_contiguous, is_tensor, storage

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "clamp": torch.clamp,
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "sqrt", "rsqrt")},
    **{name: getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "silu")},
    **{name: getattr(F, name) for name in ("hardswish", "hardsigmoid")},
}
"""By canonical name. Each lays its result out as its first operand."""

_FUNCTIONS = ELEMENTWISE | {"masked_fill": torch.masked_fill}


def make_out_of_place(graph: Graph) -> None:
    converted = set[Node]()
    for node in filter(is_in_place, graph.nodes):
        name, args = spelled_call(node)
        if name not in _FUNCTIONS or node.meta["writes"] != [0]:
            continue
        target = args[0]
        others = [x for x in args[1:] if is_tensor(x) and dtype(x) is not torch.bool]
        promotes = any(dtype(x) is not dtype(target) for x in others)
        is_new = target in converted or _is_new(target) or overwrites_temporary(node)
        keeps_layout = is_contiguous(target) or (name in ELEMENTWISE and is_channels_last(target))
        readers = [user for user in target.users if user < node]
        if (
            is_new
            and keeps_layout
            and not promotes
            and all(_only_reads(x, target) for x in readers)
        ):
            node.op, node.target, node.args, node.kwargs = (
                "call_function",
                _FUNCTIONS[name],
                args,
                {},
            )
            del node.meta["writes"]
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)
            converted.add(node)


def _is_new(node: Node) -> bool:
    """Whether a known operator made it, in memory of its own."""
    name, args = call(node)
    if name == "getitem" and not is_tensor(args[0]):
        return call(args[0]).name in ("sort", "max")
    return bool(name) and all(
        storage(x) is not storage(node) for x in filter(is_tensor, node.all_input_nodes)
    )


def _only_reads(user: Node, tensor: Node) -> bool:
    return written(user) == [] and is_tensor(user) and storage(user) is not storage(tensor)
