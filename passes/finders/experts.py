"""Finds a mixture's stacked experts: runs of rows, each multiplied by its own matrix.

The node stays as it is, so that it runs as written unless a kernel takes it.
"""

from torch.fx import Graph, Node

from ..graph.effects import Effects
from ..graph.sites import LinearSite
from ..graph.spellings import call
from ..graph.values import dtype, is_contiguous, is_float, is_tensor, pin, shape
from .linears import WeightView, parameter_of, weight_view, why_not_packed


def find_experts(graph: Graph, effects: Effects) -> None:
    for node in graph.nodes:
        name, args = call(node)
        if name == "quantized_experts":
            _mark_stored(node, *args)
        if name != "grouped_matmul":
            continue
        x, stack, ends, bias = args
        parameter = parameter_of(stack)
        if parameter is None or bias is not None or why_not_packed(parameter, effects):
            continue
        ranks = [len(shape(operand)) for operand in (x, stack, ends) if is_tensor(operand)]
        if ranks == [2, 3, 1] and is_float(x) and dtype(x) is dtype(node) and is_contiguous(node):
            count, in_features, out_features = (pin(stack, dim) for dim in range(3))
            site = LinearSite(in_features, out_features, dtype(x), dtype(stack), experts=count)
            node.meta["experts"] = site


def _mark_stored(node: Node, x: Node, stack: Node, _: Node, format: str, *__: object) -> None:
    if parameter_of(stack) is stack and is_contiguous(stack):
        node.meta["experts"] = LinearSite(
            pin(x, 1), pin(node, 1), dtype(x), format=format, stored=True, experts=pin(stack, 0)
        )


def stack_of(node: Node) -> tuple[Node, WeightView]:
    """The parameter, and the [experts, out_features, in_features] or the packed bytes in it."""
    stack = call(node).args[1]
    parameter = parameter_of(stack)
    assert parameter is not None
    sizes, strides, offset = view = weight_view(stack, parameter)
    if node.meta["experts"].stored:
        return parameter, view
    sizes, strides = ((n[0], n[2], n[1]) for n in (sizes, strides))
    return parameter, WeightView(sizes, strides, offset)
