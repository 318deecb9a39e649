"""The trace of one block, kept so that it can be repeated for another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from ...facts.checking import Fact
from ...facts.expressions import Expression
from .fakes import example_for, keeps_dtypes
from .journal import Mark
from .outlines import Opaque, example, leaves

_COPYABLE = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, type(None))


class CacheCall(NamedTuple):
    """Such a call is traced for every block, since each has a place of its own in the cache."""

    method: Any
    arguments: Any
    """Outlined. An `Expression` stands for a constant that is passed on unread, as an index is."""
    result: Any
    nodes: range
    """Those of the journal that it made."""


@dataclass(frozen=True)
class Template:
    source: Any
    place: Expression
    """Both say where the block is."""
    start: Mark
    modes: str | None
    arguments: Any
    layouts: tuple[Any, ...]
    """Of the arguments' nodes, which an operator could have reshaped since."""
    steps: list[Node | CacheCall]
    result: Any
    facts: list[Fact]
    """All that the trace read from within the block."""
    inputs: dict[Node, Any]
    """The graph's inputs that come from within the block, and their sources."""


def steps_of(
    nodes: Sequence[Node], start: int, calls: Sequence[CacheCall]
) -> list[Node | CacheCall]:
    """`nodes` is the journal's."""
    steps: list[Node | CacheCall] = []
    for call in calls:
        steps += *nodes[start : call.nodes.start], call
        start = call.nodes.stop
    return [*steps, *nodes[start:]]


def nodes_in(outline: Any) -> list[Node]:
    return [leaf for leaf in leaves(outline) if isinstance(leaf, Node)]


def opaque_in(outline: Any) -> list[Any]:
    return [leaf.variable for leaf in leaves(outline) if isinstance(leaf, Opaque)]


def reads(steps: Sequence[Node | CacheCall], result: Any) -> Iterator[Node]:
    """The nodes that the steps read but do not give."""
    given: set[Node] = set()
    for step in steps:
        used = step.all_input_nodes if isinstance(step, Node) else nodes_in(step.arguments)
        yield from (node for node in used if node not in given)
        given.update(nodes_in(step if isinstance(step, Node) else step.result))
    yield from (node for node in nodes_in(result) if node not in given)


def can_copy(steps: Sequence[Node | CacheCall], arguments: Any, result: Any) -> bool:
    """Whether all that the steps make is in the graph, and any other object was given to them."""
    calls = [step for step in steps if isinstance(step, CacheCall)]
    passed = opaque_in(([call.arguments for call in calls], result))
    passed += [call.method.obj.unwrap() for call in calls]
    return (
        all(_is_plain(step) for step in steps if isinstance(step, Node))
        and set(map(id, passed)) <= set(map(id, opaque_in(arguments)))
        # Whoever holds a list or a dict may change it, so a copy could not stand for it.
        and not any(isinstance(x, list | dict) for x in leaves(tuple(c.result for c in calls)))
        and not any(isinstance(x, list | dict) for x in leaves(result))
    )


def copy_node(output: Any, old: Node, move: Callable[[Node], Node]) -> Node:
    """Adds the same call on other inputs to Dynamo's graph."""
    args, kwargs = map_arg((old.args, old.kwargs), move)
    new: Node = output.current_tracer.create_node(old.op, old.target, args, kwargs)
    new.meta["example_value"] = example_for(old, move)
    return new


def is_size(node: Node) -> bool:
    """Or a shape, or a condition on sizes."""
    return isinstance(example(node), torch.Size | torch.SymInt | torch.SymBool)


def _is_plain(node: Node) -> bool:
    """No subgraph, no switch of mode, no gradient, and no size that depends on data."""
    values = leaves(example(node))
    return (
        node.op in ("call_function", "call_method")
        and not isinstance(node.target, torch._ops.HigherOrderOperator)
        and not node.meta.get("unbacked_bindings")
        and "example_value" in node.meta
        and all(isinstance(x, (*_COPYABLE, list)) for x in values)
        and not (torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in values))
        and keeps_dtypes(node)
    )
