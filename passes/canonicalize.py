"""Turns many spellings into the few nodes of `nodes`."""

from torch.fx import Graph

from . import norms, rotaries
from .activations import find_activations
from .attention import find_attention
from .decompose import decompose
from .densify import densify
from .duplicates import merge_duplicates
from .effects import Effects
from .experts import find_experts
from .linears import find_linears
from .merged_heads import split_merged_heads
from .patterns import apply_rules
from .shards import localize_linears
from .simplify import simplify


def canonicalize_linears(graph: Graph) -> None:
    """For a graph that needs gradients, where all else must stay as autograd knows it."""
    decompose(graph)
    find_linears(graph, Effects(graph))


def canonicalize(graph: Graph) -> None:
    """Rewrites in place. A site that must stay as written gets its reason in `meta["left"]`."""
    decompose(graph)
    localize_linears(graph)
    simplify(graph)
    effects = Effects(graph)
    find_activations(graph, effects)
    find_linears(graph, effects)
    find_experts(graph, effects)
    apply_rules(graph, [*norms.RULES, *rotaries.RULES], effects)
    densify(graph, effects)
    split_merged_heads(graph, effects)
    find_attention(graph, effects)
    merge_duplicates(graph, effects)
    simplify(graph)
