"""Turns a fused graph into a pure function of the model's inputs and the packed constants."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from ..kernels.interface import Kernel
from ..passes.editing import erase_unused
from ..passes.nodes import CANONICAL
from .grouping import group_native_nodes


def lower(root: GraphModule, graph: Graph, kernels: Mapping[Node, Kernel]) -> Callable[..., Any]:
    """Native nodes become programs. Any other canonical node runs as the function that it is."""
    erase_unused(reversed(graph.nodes))
    group_native_nodes(graph, kernels)
    for node in graph.nodes:
        if node.target in CANONICAL:
            _take_plain_arguments(node)
    return GraphModule(root, graph).forward


def _take_plain_arguments(node: Node) -> None:
    """Generated code cannot spell a canonical node's settings, so a closure holds them."""
    function, template, sources = node.target, node.args, node.all_input_nodes
    assert callable(function)

    def run(*values: Any) -> Any:
        return function(*map_arg(template, dict(zip(sources, values, strict=True)).__getitem__))

    run.__name__ = function.__name__
    node.target, node.args = run, tuple(sources)
