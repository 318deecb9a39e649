"""For audits: runs each site twice, in its kernel and in float, and carries on with the float."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from ..passes.graph.values import example

Compare = Callable[[int, Tensor, Tensor], None]
"""Gets a site's number, its kernel's result and the float result."""


def add_comparisons(sites: Mapping[int, Node], compare: Compare) -> dict[int, Node]:
    """Returns a twin of each site, to be given its kernel."""
    twins = {}
    for number, site in sites.items():
        graph = site.graph
        with graph.inserting_before(site.next):
            twins[number] = twin = graph.node_copy(site)
            twin.meta["example_value"] = torch.empty_like(example(site))
            graph.call_function(compare, (number, twin, site))
    return twins
