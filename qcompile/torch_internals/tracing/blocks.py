"""Traces a repeated block once, and copies its nodes for the blocks that are like it.

A trace follows from what it reads. Dynamo lists all that it read from within a block, as guards. If
those hold for another block, its arguments have the same layouts, and no object that either could
reach has changed meanwhile, then tracing it would give the same nodes. Anything else is traced.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import UserMethodVariable, VariableTracker
from torch._dynamo.variables.lazy import LazyConstantVariable
from torch.fx import Node

from ...facts.checking import Check, Fact, hold
from ...facts.expressions import Expression, Inexpressible, Known, evaluate, substitute
from .guards import Questions, guard_with, modes
from .journal import Journal
from .outlines import Outlines, example, is_same_layout, layout, mapped, match
from .sources import moved_source
from .templates import (
    CacheCall,
    Template,
    can_copy,
    copy_node,
    is_size,
    nodes_in,
    opaque_in,
    reads,
    steps_of,
)
from .weights import add_weight, is_plain_new_weight

_IN_A_LIST = re.compile(r"\._modules\['\w+'\]$")
_KINDS = 4
"""Of one class, such as layers with and without a window. Blocks that all differ get no more."""

Trace = Callable[[list[Any], dict[str, Any]], Any]
"""Traces a call, given the variables of its arguments."""


def repeated_blocks(model: torch.nn.Module) -> set[int]:
    """The ids of the modules that have parts, and a sibling of their class."""
    found = set()
    for parent in model.modules():
        blocks = [
            child for child in parent._modules.values() if child is not None and child._modules
        ]
        kinds = list(map(type, blocks))
        found |= {id(block) for block in blocks if kinds.count(type(block)) > 1}
    return found


class Blocks:
    def __init__(
        self, journal: Journal, outlines: Outlines, questions: Questions, refused: set[type]
    ) -> None:
        """`refused` outlasts a restart."""
        self._journal, self._outlines, self._questions = journal, outlines, questions
        self._output, self._refused = journal.output, refused
        self._templates: dict[type, list[Template]] = defaultdict(list)
        self._cache_calls: list[CacheCall] = []
        self._cache_reads = self._recording = 0
        self._copied: list[Fact] = []
        """What the copies rest on."""
        self._passed_on: list[Fact] = []
        self._is_guarded = False

    def call(
        self, tx: Any, block: Any, args: list[Any], kwargs: dict[str, Any], trace: Trace
    ) -> Any:
        kind = type(block.value)
        is_plain = self._output.is_root_tracer() and self._journal.on_node is None
        if not is_plain or kind in self._refused or not _IN_A_LIST.search(block.source.name):
            return trace(args, kwargs)
        arguments, templates = self._outlines.of((args, kwargs)), self._templates[kind]
        for template in templates:
            if (fit := self._fit(template, block, arguments, [args, kwargs])) is not None:
                return self._copy(tx, template, block, *fit)
        if len(templates) == _KINDS:
            return trace(args, kwargs)
        return self._record(block, arguments, [args, kwargs], trace)

    def call_cache(
        self, tx: Any, method: Any, args: list[Any], kwargs: dict[str, Any], trace: Trace
    ) -> Any:
        if not self._recording or self._journal.is_in_cache or self._journal.on_node is not None:
            return trace(args, kwargs)
        place = self._questions.sources.expression

        def outline(x: Any) -> Any:
            is_unread = type(x) is LazyConstantVariable and not x.is_realized()
            is_own = is_unread and "._modules[" in x.source.name
            return place(x.source) if is_own else self._outlines.of(x)

        arguments = tuple(map(outline, args)), {name: outline(x) for name, x in kwargs.items()}
        return self._trace_cache(tx, method, arguments, trace, (args, kwargs))

    def note_cache_read(self, found: Any) -> None:
        """What a block reads from a cache by itself, the cache's methods may have changed."""
        self._cache_reads += not self._journal.is_in_cache and type(found) is not UserMethodVariable

    def _trace_cache(
        self, tx: Any, method: Any, arguments: Any, trace: Trace, variables: Any = None
    ) -> Any:
        def variable(outline: Any, given: Any = None) -> Any:
            if type(outline) is Expression:
                self._rest_on(self._passed_on, [fact := self._questions.fact(outline)])
                return self._outlines.variable(tx, fact.answer)
            return self._outlines.variable(tx, outline) if given is None else given

        positional, named = arguments
        given: Any = variables or ([None] * len(positional), {})
        args = list(map(variable, positional, given[0]))
        kwargs = {name: variable(x, given[1].get(name)) for name, x in named.items()}
        start, before = len(self._journal.nodes), self._outlines.of((args, kwargs))
        self._journal.is_in_cache = True
        try:
            result = trace(args, kwargs)
        finally:
            self._journal.is_in_cache = False
        self._cache_reads += not match(before, self._outlines.of((args, kwargs)), {}, False)
        nodes = range(start, len(self._journal.nodes))
        self._cache_calls.append(CacheCall(method, arguments, self._outlines.of(result), nodes))
        return result

    def _rest_on(self, facts: list[Fact], more: list[Fact]) -> None:
        if not self._is_guarded:
            self._is_guarded = True
            guard_with(Check(self._copied))
            guard_with(Check(self._passed_on))
        facts += more

    def _record(self, block: Any, arguments: Any, variables: list[Any], trace: Trace) -> Any:
        journal, before = self._journal, self._state()
        start, calls, copied = journal.mark(), len(self._cache_calls), len(self._copied)
        layouts = _layouts(arguments)
        self._recording += 1
        try:
            variable = trace(*variables)
        finally:
            self._recording -= 1
        result = self._outlines.of(variable)
        steps = steps_of(journal.nodes, start.nodes, self._cache_calls[calls:])
        if (
            before == self._state()
            and is_same_layout(layouts, _layouts(arguments))
            and journal.is_as_at(start, [variables, variable], but_for_caches=True)
            and can_copy(steps, arguments, result)
            and set(journal.nodes[start.nodes :]).isdisjoint(reads(steps, result))
        ):
            try:
                place, facts, inputs = self._within(block.source)
            except Inexpressible:
                return variable
            facts += self._copied[copied:]
            call = arguments, layouts, steps, result
            template = Template(block.source, place, start, modes(), *call, facts, inputs)
            self._templates[type(block.value)].append(template)
        return variable

    def _state(self) -> tuple[Any, ...]:
        return modes(), self._cache_reads, len(self._output.random_calls)

    def _within(self, source: Any) -> tuple[Expression, list[Fact], dict[Node, Any]]:
        output, name = self._output, source.name
        guards = [guard for guard in output.guards if name in guard.name]
        sources = {x: x.meta["grapharg"].source for x in output.graph.find_nodes(op="placeholder")}
        inputs = {node: found for node, found in sources.items() if name in found.name}
        place = self._questions.fact(self._questions.sources.expression(source)).question
        return place, self._questions.facts(guards, output), inputs

    def _fit(
        self, template: Template, block: Any, arguments: Any, variables: list[Any]
    ) -> tuple[dict[Node, Node], Known, list[Fact]] | None:
        """The nodes, expressions and facts that stand for the template's."""
        nodes: dict[Node, Node] = {}
        if modes() != template.modes or not match(template.arguments, arguments, nodes, True):
            return None
        changed = {old for old, new in nodes.items() if old is not new}
        if not (
            is_same_layout(template.layouts, _layouts(arguments))
            and self._are_only_arguments(changed, template)
            and self._journal.is_as_at(template.start, variables, but_for_caches=True)
            and self._has_one_route(block, template)
        ):
            return None
        place, known = self._questions.sources.expression, self._questions.known
        moved: Known = {template.place: place(block.source)}
        facts = [Fact(substitute(question, moved), answer) for question, answer in template.facts]
        for node, source in template.inputs.items():
            if not isinstance(example(node), torch.Tensor):
                pair = place(source), substitute(place(source), moved)
                facts.append(Fact(Expression("eq", *pair), True))
        if not hold(facts, known):
            return None
        pairs = [
            (known[old], known[new]) for old, new in moved.items() if new in known and old in known
        ]
        if any(a is not b and any(map(self._journal.is_modified, (a, b))) for a, b in pairs):
            return None
        return nodes, moved, facts

    def _are_only_arguments(self, nodes: set[Node], template: Template) -> bool:
        """Whether the block can have got these tensors in no other way, which a copy would miss."""
        reached: set[Node] = set()

        def note(variable: Any) -> None:
            if (proxy := vars(variable).get("proxy")) is not None:
                reached.add(proxy.node)

        self._journal.visit_shared(note, opaque_in(template.arguments))
        inputs = {node.meta["grapharg"].source.name for node in nodes if node.op == "placeholder"}
        return reached.isdisjoint(nodes) and inputs.isdisjoint(self._aliased())

    def _aliased(self) -> dict[str, str]:
        """The sources of objects that the trace has also reached in a second way, and that way."""
        guards = [x for x in self._output.guards if type(x.create_fn) is functools.partial]
        return {b.name: x.name for x in guards if (b := x.create_fn.keywords.get("source_b"))}

    def _has_one_route(self, block: Any, template: Template) -> bool:
        """Otherwise a test such as `self is last` could tell it from the template, unguarded."""
        name, tracked = block.source.name, self._output.side_effects.id_to_variable
        own = set(block.value.modules()) - set(self._questions.known[template.place].modules())
        for part in own:
            if (known := tracked.get(id(part))) is not None and name not in known.source.name:
                return False
        return not any(a.startswith(name) and name not in b for a, b in self._aliased().items())

    def _copy(
        self, tx: Any, template: Template, block: Any,
        nodes: dict[Node, Node], moved: Known, facts: list[Fact],
    ) -> Any:  # fmt: skip
        self._rest_on(self._copied, facts)
        laid_out = {x.operands[0] for x, _ in facts if x.operation == "tensor_layout"}
        sources = {template.source: block.source}
        for node, source in template.inputs.items():
            if isinstance(example(node), torch.Tensor) and node not in nodes:
                own = moved_source(source, sources)
                place = substitute(self._questions.sources.expression(source), moved)
                value = evaluate(place, self._questions.known)
                if place in laid_out and is_plain_new_weight(self._output, value):
                    found = add_weight(tx, value, own)
                else:
                    found = VariableTracker.build(tx, value, own)
                nodes[node] = self._outlines.of(found)
                if block.source.name not in own.name or not match(node, nodes[node], {}, True):
                    self._give_up(block)

        def move(leaf: Any) -> Any:
            return nodes.get(leaf, leaf) if isinstance(leaf, Node) else substitute(leaf, moved)

        for step in template.steps:
            if isinstance(step, Node):
                # Equal layouts have equal sizes, so the template's nodes for those will do.
                nodes[step] = step if is_size(step) else copy_node(self._output, step, move)
                continue
            call = functools.partial(step.method.call_function, tx)
            self._trace_cache(tx, step.method, mapped(step.arguments, move), call)
            if not match(step.result, self._cache_calls[-1].result, nodes, may_add=True):
                self._give_up(block)
        return self._outlines.variable(tx, mapped(template.result, move))

    def _give_up(self, block: Any) -> None:
        self._refused.add(type(block.value))
        self._journal.restart(f"{type(block.value).__name__} cannot be repeated")


def _layouts(outline: Any) -> tuple[Any, ...]:
    return tuple(part for node in nodes_in(outline) for part in layout(node))
