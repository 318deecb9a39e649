"""Traces a function that is `alike_for_each_layer` once, and copies its nodes for other layers."""

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from torch.fx import Node

from .guards import modes
from .journal import Journal
from .outlines import Outlines, mapped, match
from .templates import can_copy, copy_node, nodes_in, reads

_LAYER = "layer"


class _Call(NamedTuple):
    modes: str | None
    arguments: Any
    """Outlined, without the layer."""
    nodes: list[Node]
    result: Any


class Layers:
    def __init__(self, journal: Journal, outlines: Outlines) -> None:
        self._journal, self._outlines = journal, outlines
        self._traced: dict[CodeType, _Call] = {}

    def inline(self, tx: Any, code: CodeType, args: list[Any], trace: Callable[[], Any]) -> Any:
        journal, output = self._journal, self._journal.output
        if not output.is_root_tracer() or journal.on_node is not None:
            return trace()
        layer, *arguments = self._outlines.of(args)
        call, nodes = self._traced.get(code), dict[Node, Node]()
        if (
            call is not None
            and type(layer) is int
            and call.modes == modes()
            and match(call.arguments, arguments, nodes, may_add=True)
        ):
            for old in call.nodes:
                nodes[old] = copy_node(output, old, nodes.__getitem__)
                _set_layer(nodes[old], layer)
            return self._outlines.variable(tx, mapped(call.result, nodes.__getitem__))
        start, variable = len(journal.nodes), trace()
        call = _Call(modes(), arguments, journal.nodes[start:], self._outlines.of(variable))
        with_results = [node for node in call.nodes if node.users]
        reads_only_arguments = set(reads(call.nodes, call.result)) <= set(nodes_in(arguments))
        if reads_only_arguments and can_copy(with_results, arguments, call.result):
            self._traced[code] = call
        return variable


def _set_layer(node: Node, layer: int) -> None:
    schema = getattr(getattr(node.target, "default", None), "_schema", None)
    for position, argument in enumerate(schema.arguments if schema else ()):
        if argument.name == _LAYER:
            node.update_arg(position, layer)
