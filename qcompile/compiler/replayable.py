"""Whether a graph is nothing but kernels on one device, which is all that a replay repeats."""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from ..formats.format import Layout
from ..formats.table import parse_format
from ..kernels.interface import BaseKernel
from ..kernels.registry import packed_kernel
from ..passes.finders.linears import product_of
from ..passes.graph import nodes
from ..passes.graph.effects import written
from ..passes.graph.spellings import spelled_call, spelling
from ..passes.graph.values import SYMBOLIC, example, is_tensor, shape, storage, strides
from ..torch_internals.graphs import has_data_dependent_size, is_mode_switch
from .replaying import Inputs

_WAIT_FOR_THE_DEVICE = {"cache_read", "quantized_linear", "quantized_experts", "grouped_matmul"}


def written_memory(graph: Graph) -> set[object]:
    """The storages that a graph may write to. A call that is not understood may write to any."""
    tensors = (
        node.all_input_nodes if (found := written(node)) is None else found for node in graph.nodes
    )
    return {storage(x) for group in tensors for x in group if is_tensor(x)}


def returned_memory(graph: Graph) -> list[object]:
    (output,) = graph.find_nodes(op="output")
    return list(map(storage, filter(is_tensor, output.all_input_nodes)))


def why_not_replayable(graph: Graph, kernels: Mapping[Node, BaseKernel]) -> str | None:
    tensors = [node for node in graph.nodes if is_tensor(node) and node.users]
    if len({example(node).device for node in tensors}) > 1:
        return "its tensors are on several devices"
    returned = returned_memory(graph)
    given = {storage(node) for node in tensors if node.op == "placeholder"}
    if len(set(returned) - given) < len(returned):
        return "its results share memory with its inputs, or with each other"
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and not _only_launches(node, kernels):
            name = spelling(node) or getattr(node.target, "__name__", node.target)
            return f"{name} may wait for the device"
    return None


def _only_launches(node: Node, kernels: Mapping[Node, BaseKernel]) -> bool:
    name, args = spelled_call(node)
    if has_data_dependent_size(example(node)) or name in _WAIT_FOR_THE_DEVICE:
        return False
    if node.target is nodes.attention and isinstance(node.args[1], nodes.Pages):
        return node in kernels
    if node.target is nodes.linear:
        return node in kernels or product_of(node).multiply is None
    if name == "dequantize":
        layout = Layout(parse_format(args[2]), *args[3:])
        kernel = packed_kernel(layout, "dynamic", example(node).device)
        return kernel is not None and kernel.converts_rows
    is_size = isinstance(example(node), (*SYMBOLIC, torch.Size))
    return bool(name) or is_size or node.target in nodes.CANONICAL or is_mode_switch(node)


def inputs_of_replay(inputs: list[Node], written_to: set[object]) -> Inputs:
    found = Inputs([], [], [], [])
    for position, node in enumerate(inputs):
        if "constant" in node.meta or node.meta["weight"]:
            found.in_place.append(position)
        elif is_tensor(node):
            (found.in_place if storage(node) in written_to else found.copied).append(position)
        else:
            found.numbers.append(position)
        if is_tensor(node) and not all(type(n) is int for n in (*shape(node), *strides(node))):
            found.sized.append(position)
    return found
