"""Turns many spellings into the few nodes of `nodes`."""

from torch.fx import Graph

from .decompose import decompose
from .densify import densify
from .duplicates import merge_duplicates
from .finders import norms, rotaries
from .finders.activations import find_activations
from .finders.attention import find_attention
from .finders.convolutions import find_convolutions
from .finders.experts import find_experts
from .finders.linears import find_linears
from .graph.effects import Effects
from .graph.patterns import apply_rules
from .merged_heads import split_merged_heads
from .out_of_place import make_out_of_place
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
    make_out_of_place(graph)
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
    find_convolutions(graph, effects)
    simplify(graph)
