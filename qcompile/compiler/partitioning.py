"""Gathers runs of nodes into programs. What no step covers stays a call between two of them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..kernels.interface import BaseKernel
from ..passes.graph import nodes
from ..passes.graph.editing import emit, erase_unused, is_pure
from ..passes.graph.effects import Effects, written
from ..passes.graph.values import example
from ..program.program import Program
from ..program.provider import Provider
from .operands import GraphWriter
from .translating import Translation, translate
from .unread import skip_unread_rows


class Call(NamedTuple):
    """A program, and the nodes that give what it takes."""

    provider: Provider
    program: Program
    symbols: list[Node | int]
    inputs: list[Node]
    weights: list[Node]
    constants: list[Node]


Emit = Callable[[Call, Node, list[Any]], Node]
"""Adds the call of a program before a node, given its outputs' example values."""


def _is_anchor(node: Node, kernels: Mapping[Node, BaseKernel]) -> bool:
    """Whether it repays a program. Other steps only save Python between two such nodes."""
    return node in kernels or node.target in (nodes.norm, nodes.norm_with_residual, nodes.rotary)


class _Run:
    def __init__(self, place: tuple[Provider, Any]) -> None:
        self.place = place
        """The provider and the device."""
        self.members: dict[Node, Translation] = {}
        self.results: dict[Node, None] = {}
        self.waiting: dict[Node, None] = {}
        """Other nodes that need a member's result, and so move to after the program."""
        self.written: set[object] = set()

    def feeds(self, node: Node) -> bool:
        return any(
            x in self.members or x in self.results or x in self.waiting
            for x in node.all_input_nodes
        )


def partition(
    graph: Graph,
    kernels: Mapping[Node, BaseKernel],
    providers: Mapping[Node, Provider],
    emit_call: Emit,
) -> None:
    """`providers` has the sites that programs may take. Other steps join any provider's run."""
    kernels = {node: kernels[node] for node in providers}
    effects, writer = Effects(graph), GraphWriter(graph)
    found = {x: steps for x in list(graph.nodes) if (steps := translate(writer, x, kernels))}
    for node in _prologue(graph, writer, found, kernels):
        found.pop(node, None)
    replaced: dict[Node, Node] = {}
    run = _Run((next(iter(providers.values())), None))

    def close(before: Node, place: tuple[Provider, Any]) -> _Run:
        if any(_is_anchor(member, kernels) for member in run.members):
            _replace(run, writer, before, replaced, emit_call)
        return _Run(place)

    for node in list(graph.nodes):
        if node in run.results:
            continue
        if (translation := found.get(node)) is not None:
            tensor = next(iter([*translation.results, *translation.reads]))
            place = providers.get(node, run.place[0]), example(tensor).device
            if place != run.place or not translation.reads.isdisjoint(run.waiting):
                run = close(node, place)
            run.members[node] = translation
            run.results.update(dict.fromkeys(translation.results))
            run.written |= effects.memory(written(node) or [])
        elif (
            node.op == "output"
            or effects.has_effect(node)
            or (
                run.written
                and writer.source_of(node) is None
                and run.written & effects.memory(node.all_input_nodes)
            )
        ):
            run = close(node, run.place)
        elif run.feeds(node):
            if is_pure(node):
                run.waiting[node] = None
            else:
                run = close(node, run.place)
    erase_unused(reversed(graph.nodes))


def _prologue(
    graph: Graph,
    writer: GraphWriter,
    found: Mapping[Node, Translation],
    kernels: Mapping[Node, BaseKernel],
) -> set[Node]:
    """All that feeds a call which depends on no anchor. Left as written, it never cuts a run."""
    anchored, staying = set[Node](), set[Node]()
    parts = {result for translation in found.values() for result in translation.results}
    for node in graph.nodes:
        if _is_anchor(node, kernels) or not anchored.isdisjoint(node.all_input_nodes):
            anchored.add(node)
    for node in reversed(graph.nodes):
        is_view = writer.source_of(node) is not None or not hasattr(example(node), "shape")
        is_call = node not in found and node not in parts and not is_view and node not in anchored
        if is_call or node in staying:
            staying.update(node.all_input_nodes)
    return staying


def _replace(
    run: _Run, writer: GraphWriter, before: Node, replaced: dict[Node, Node], emit_call: Emit
) -> None:
    """`replaced` has the node that now stands for each output of an earlier program."""
    inside = {*run.members, *run.results}
    for node in reversed(run.waiting):
        if all(user in inside for user in node.users):
            inside.add(node)
    outputs = [result for result in run.results if not inside.issuperset(result.users)]
    steps = [step for translation in run.members.values() for step in translation.steps]
    numbers = [writer.view(output).value for output in outputs]
    program, numbers = writer.program(steps, numbers, len(writer.symbols))
    program = skip_unread_rows(program)

    def sources(role: Any) -> list[Node]:
        found = (writer.nodes[numbers[place]] for place in program.numbers(role))
        return [replaced.get(node, node) for node in found]

    given = map(sources, ("input", "weight", "constant"))
    values = list(map(example, outputs))
    call = emit_call(Call(run.place[0], program, writer.symbols, *given), before, values)
    call.meta["program"] = program
    for index, output in enumerate(outputs):
        replaced[output] = emit(before, operator.getitem, call, index, value=values[index])
        output.replace_all_uses_with(replaced[output], lambda user: user not in inside)
    for node in run.waiting:
        if node not in inside:
            before.prepend(node)
    for node in sorted(inside, reverse=True):
        node.graph.erase_node(node)
        node.meta["erased"] = True
