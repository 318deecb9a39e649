"""Turns a fused graph into a pure function of the model's inputs and the packed constants."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node, map_arg

from ..kernels.interface import Kernel
from ..passes.finders.linears import product_of
from ..passes.graph.editing import erase_unused
from ..passes.graph.nodes import CANONICAL, Pages, attention, attention_by, linear
from ..passes.graph.spellings import call
from ..passes.graph.values import dtype
from .grouping import group_native_nodes
from .handing_over import COMPILERS, hand_over


def lower(
    root: GraphModule, graph: Graph, kernels: Mapping[Node, Kernel], mode: str | None = None
) -> Callable[..., Any]:
    """Native nodes become programs. Any other canonical node runs as the function that it is.

    `mode` is that of `torch.compile`, for Inductor.
    """
    erase_unused(reversed(graph.nodes))
    _let_kernels_append(graph, kernels)
    group_native_nodes(graph, kernels)
    own = set()
    for node in graph.nodes:
        if node.target is linear and _needs_no_conversion(node):
            node.target, node.args = F.linear, (node.args[0], *product_of(node)[:2])
        elif node.target in CANONICAL:
            has_kernel = node.target is attention and node in kernels
            function = attention_by(kernels[node].attend) if has_kernel else node.target
            _take_plain_arguments(node, function)
            own.add(node.target)
    backends = {COMPILERS.get(kernel.device_type) for kernel in kernels.values()}
    if len(backends) == 1 and (backend := backends.pop()) is not None:
        return hand_over(root, graph, own, backend, mode)
    return GraphModule(root, graph).forward


def _needs_no_conversion(node: Node) -> bool:
    product = product_of(node)
    return product.multiply is None and all(dtype(x) is product.dtype for x in node.all_input_nodes)


def _let_kernels_append(graph: Graph, kernels: Mapping[Node, Kernel]) -> None:
    writers = {
        (keys.pages, keys.layer): kernel.append
        for node, kernel in kernels.items()
        if kernel.overrides("append") and isinstance(keys := node.args[1], Pages)
    }
    for node in graph.nodes if writers else ():
        if call(node).name == "cache_append":
            node.target = writers.get((node.args[0], node.args[4]), node.target)


def _take_plain_arguments(node: Node, function: Callable[..., Any]) -> None:
    """Generated code cannot spell a canonical node's settings, so a closure holds them."""
    template, sources = node.args, node.all_input_nodes

    def run(*values: Any) -> Any:
        return function(*map_arg(template, dict(zip(sources, values, strict=True)).__getitem__))

    run.__name__ = function.__name__
    node.target, node.args = run, tuple(sources)
