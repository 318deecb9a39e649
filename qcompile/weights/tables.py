"""Which embeddings a packed table can stand in for. Their `forward` decides, not their class."""

import inspect
from typing import NamedTuple

import torch
from torch import nn
from torch.fx import Graph, Node

from ..passes.graph.spellings import call
from ..passes.graph.values import dtype, shape
from ..torch_internals.recording import fake_tensors, fake_twin, record


class Table(NamedTuple):
    """An embedding that looks up rows, and at most multiplies them by one number."""

    factor: float | str | None
    """The number, or the name of the buffer that holds it."""


def as_table(module: nn.Module) -> Table | None:
    """Runs no hook, and changes nothing in the module."""
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return None
    if [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    if not module.weight.is_floating_point():
        return None
    if type(module).forward is nn.Embedding.forward:
        return Table(None)
    takes_only_ids = len(inspect.signature(type(module).forward).parameters) == 2
    graph = _graph_of(module) if takes_only_ids else None
    return None if graph is None else _table_in(graph)


def _graph_of(module: nn.Module) -> Graph | None:
    """None if the module does not take a matrix of ids."""
    with fake_tensors(), torch.no_grad():
        twin, ids = fake_twin(module), torch.empty(2, 3, dtype=torch.long)
        tensors = {"input": ids, **dict(twin.named_parameters()), **dict(twin.named_buffers())}
        try:
            return record(lambda: twin.forward(ids), tensors)
        except Exception:  # The input is a guess, and a module may reject it in any way.
            return None


def _table_in(graph: Graph) -> Table | None:
    ids, weight, *_ = graph.find_nodes(op="placeholder")
    result = graph.find_nodes(op="output")[0].args[0]
    name, operands = call(result)
    rows, factor = operands if name == "mul" else (result, None)
    if call(rows) != ("embedding", (ids, weight)) or dtype(result) is not dtype(weight):
        return None
    if not isinstance(factor, Node):
        return Table(factor)
    # Without a cast to the weight's dtype, half precision would round the product otherwise.
    is_cast = factor.target == "to" and dtype(factor) is dtype(weight) and not shape(factor)
    buffer = factor.all_input_nodes[0] if is_cast else ids
    return Table(str(buffer.target)) if buffer.op == "placeholder" and buffer is not ids else None
