"""For audits: runs each site twice, in its kernel and in float, and carries on with the float."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats import pages
from ..passes.graph.sites import Pages
from ..passes.graph.spellings import call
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
        if isinstance(keys := site.args[1], Pages) and keys.scales is not None:
            _bypass_rounding(site, keys)
    return twins


def _bypass_rounding(attention: Node, keys: Pages) -> None:
    """Lets attention on 8-bit pages see this call's keys and values as they were before."""
    append = attention.prev
    while append.op != "root" and not _feeds(append, keys):
        append = append.prev
    if append.op != "root":
        with attention.graph.inserting_before(attention):
            exact = attention.graph.call_function(_float_pages, (*keys[:6], *append.args[5:]))
            table = attention.graph.call_function(_one_page_each, (keys.lengths,))
        attention.update_arg(1, keys._replace(pages=exact, scales=None, block_table=table, layer=0))


def _feeds(node: Node, keys: Pages) -> bool:
    is_append = call(node).name == "cache_append"
    return is_append and (node.args[0], node.args[4]) == (keys.pages, keys.layer)


def _one_page_each(lengths: Tensor) -> Tensor:
    return torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)[:, None]


def _float_pages(*arguments: Any) -> Tensor:
    """Takes a cache, its length and its last tokens, and copies it to one page per sequence."""
    *cache, length, key, value = arguments
    stored = torch.stack(torch.ops.qcompile.cache_read(*cache, length, torch.float32), 1)
    copied = torch.nn.functional.pad(stored, (0, 0, 0, -length % 16))[:, None]
    pages.append(copied, None, _one_page_each(cache[3]), cache[3], 0, key, value)
    return copied
