"""Puts `ones`, `branches`, `blocks` and `layers` into Dynamo for one trace.

These replace methods of Dynamo's classes. Only one thread traces at a time, so no other sees that.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from torch._dynamo import config, output_graph, utils
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    UnspecializedNNModuleVariable,
    UserDefinedObjectVariable,
    UserMethodVariable,
)
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx import Node, Tracer

from ...facts.expressions import Known
from ..dynamo import ALIKE_FOR_EACH_LAYER, ON_EXAMPLES, attribute_reader
from ..graphs import sizes_of_one_stay_open
from .blocks import Blocks
from .branches import Branches
from .fakes import copy_known_results
from .guards import Questions
from .journal import Journal
from .layers import Layers
from .ones import OpenOnes, run_operator
from .outlines import Outlines, example, mapped
from .templates import opaque_in

_CACHES = "transformers.cache_utils", "qcompile.serving.cache"
"""The methods of these modules' classes read and change nothing but their own object."""


def _is_cache(variable: Any) -> bool:
    kind = type(variable.value) if type(variable) is UserDefinedObjectVariable else object
    return kind.__module__ in _CACHES and hasattr(kind, "update")


class _Thrift:
    """Each method takes the place of one of Dynamo's, which it gets as its first argument."""

    def __init__(self, scope: Mapping[str, Any], roots: Known, repeated: set[int]) -> None:
        self._scope, self._roots, self._repeated = scope, roots, repeated
        self._refused_blocks: set[type] = set()
        self._refused_functions: set[types.CodeType] = set()

    def start(self, initialize: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        """Dynamo starts anew after each restart."""
        self._journal, self._outlines = Journal(output), Outlines(output)
        questions = Questions(self._scope, dict(self._roots))
        self._blocks = Blocks(self._journal, self._outlines, questions, self._refused_blocks)
        self._branches = Branches(self._journal, self._outlines, self._refused_functions)
        self._layers = Layers(self._journal, self._outlines)
        initialize(output, *args, **kwargs)
        copy_known_results(output.fake_mode)

    def create_node(self, create: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        node = create(tracer, *args, **kwargs)
        if tracer.parent is None:
            self._journal.note_node(node)
        return node

    def store_attr(
        self, store: Any, effects: Any, item: Any, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        self._journal.note_change(item, name)
        return store(effects, item, name, *args, **kwargs)

    def load_attr(self, load: Any, effects: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
        """An attribute that the trace has set is read this way, past `get_attribute`."""
        found = load(effects, item, *args, **kwargs)
        if _is_cache(item.unwrap()):
            self._blocks.note_cache_read(found)
        return found

    def mutation(self, note: Any, effects: Any, var: Any) -> Any:
        self._journal.note_change(var, None)
        return note(effects, var)

    def create_symbolic(self, create: Any, *args: Any, **kwargs: Any) -> Any:
        return self._branches.answer(create(*args, **kwargs))

    def inline_call(
        self, inline: Any, kind: Any, tx: Any, function: Any, args: Any, kwargs: Any, **rest: Any
    ) -> Any:
        if function.get_code() in ON_EXAMPLES:
            given = self._outlines.of((list(args), dict(kwargs)))
            if not opaque_in(given):
                examples = mapped(given, lambda x: example(x) if isinstance(x, Node) else x)
                return ConstantVariable.create(bool(function.fn(*examples[0], **examples[1])))

        def trace() -> Any:
            return inline(kind, tx, function, list(args), dict(kwargs), **rest)

        if function.get_code() in ALIKE_FOR_EACH_LAYER:
            return self._layers.inline(tx, function.get_code(), list(args), trace)
        return self._branches.inline(function.get_code(), trace, [function, args, kwargs])

    def call_module(self, call: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if id(module.value) not in self._repeated or module.source is None:
            return call(module, tx, args, kwargs)
        return self._blocks.call(tx, module, list(args), kwargs, lambda *x: call(module, tx, *x))

    def call_method(self, call: Any, method: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not _is_cache(method.obj.unwrap()):
            return call(method, tx, args, kwargs)
        return self._blocks.call_cache(
            tx, method, list(args), kwargs, lambda *x: call(method, tx, *x)
        )

    def get_attribute(self, get: Any, owner: Any, tx: Any, name: str) -> Any:
        if not _is_cache(owner):
            return get(owner, tx, name)
        found = None
        try:
            return (found := get(owner, tx, name))
        finally:
            self._blocks.note_cache_read(found)


def _create_proxy(create: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a stack trace, which takes longer than all the rest, and which nothing here reads."""
    return (Tracer.create_proxy if tracer.parent is None else create)(tracer, *args, **kwargs)


def _finish(finish: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo writes the graph as Python just to add assertions, even where it has none to add."""
    sizes = output.shape_env
    depends_on_data = sizes.var_to_range.keys() - sizes.backed_var_to_val.keys()
    if depends_on_data or sizes.deferred_runtime_asserts:
        return finish(output, *args, **kwargs)
    with config.patch(do_not_emit_runtime_asserts=True):
        return finish(output, *args, **kwargs)


def _replaced(owner: Any, name: str, by: Callable[..., Any]) -> Any:
    original = vars(owner)[name]
    is_of_class = isinstance(original, classmethod)
    function = original.__func__ if is_of_class else original

    def method(*args: Any, **kwargs: Any) -> Any:
        return by(function, *args, **kwargs)

    return mock.patch.object(owner, name, classmethod(method) if is_of_class else method)


@contextlib.contextmanager
def tracing_less(scope: Mapping[str, Any], roots: Known, repeated: set[int]) -> Iterator[None]:
    """For a frame with these globals and arguments. `repeated` has the ids of blocks to compare."""
    thrift = _Thrift(scope, roots, repeated)
    with (
        mock.patch.object(output_graph, "ShapeEnv", OpenOnes),
        sizes_of_one_stay_open(),
        _replaced(utils, "run_node", run_operator),
        _replaced(output_graph.OutputGraph, "__init__", thrift.start),
        _replaced(output_graph.OutputGraph, "compile_and_call_fx_graph", _finish),
        _replaced(output_graph.SubgraphTracer, "create_node", thrift.create_node),
        _replaced(output_graph.SubgraphTracer, "create_proxy", _create_proxy),
        _replaced(SideEffects, "store_attr", thrift.store_attr),
        _replaced(SideEffects, "load_attr", thrift.load_attr),
        _replaced(SideEffects, "mutation", thrift.mutation),
        _replaced(SymNodeVariable, "create", thrift.create_symbolic),
        _replaced(InliningInstructionTranslator, "inline_call", thrift.inline_call),
        _replaced(UnspecializedNNModuleVariable, "call_function", thrift.call_module),
        _replaced(UserMethodVariable, "call_function", thrift.call_method),
        _replaced(UserDefinedObjectVariable, attribute_reader(), thrift.get_attribute),
    ):
        yield
