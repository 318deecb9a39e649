"""On an accelerator, the device's own compiler takes the rewritten graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ..formats import pages
from ..passes.graph.spellings import call

COMPILERS = {"cuda": "inductor", "xla": "openxla"}

_PLAIN_TORCH = {"cache_append": pages.append, "cache_read": pages.read}
"""The operators check their tables on the host, which would stall the device."""


def hand_over(
    root: GraphModule, graph: Graph, own: set[Any], backend: str, mode: str | None
) -> Callable[..., Any]:
    """`own` are the functions that Dynamo need not look into, as AOTAutograd traces them."""
    for node in graph.nodes:
        node.target = _PLAIN_TORCH.get(call(node).name, node.target)
        node.meta = {}
    torch.compiler.allow_in_graph(list(own))
    settings: dict[str, Any] = {"mode": mode} if backend == "inductor" else {"dynamic": False}
    compiled: Callable[..., Any] = torch.compile(
        GraphModule(root, graph).forward, backend=backend, **settings
    )
    return compiled
