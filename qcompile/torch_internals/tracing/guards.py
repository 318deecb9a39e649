"""Dynamo's guards as facts. A guard of a kind that is not known here is `Inexpressible`."""

import enum
import json
import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...facts.checking import Check, Fact
from ...facts.expressions import Expression, Inexpressible, Known, evaluate
from ..dynamo import is_compiling
from .sources import Sources, name_of

_native: Any = torch._C._dynamo.guards

_OF_MODES = {
    "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "DEFAULT_DEVICE",
    "TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS",
}  # fmt: skip
"""`modes` answers these. Hooks on saved tensors change only what AOTAutograd would compile."""

_OF_VALUE = {
    "CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "ID_MATCH", "FUNCTION_MATCH",
    "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "CLOSURE_MATCH", "PYMODULE_MATCH",
}  # fmt: skip
_OF_MEMBERS = {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"}
_LASTING = (
    type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType,
    enum.Enum, frozenset, torch._ops.OperatorBase, torch._ops.OpOverloadPacket,
)  # fmt: skip


class Questions:
    """Of one traced frame. `known` has the values of the roots, as they were when it was traced."""

    def __init__(self, scope: Mapping[str, Any], known: Known) -> None:
        self.sources, self.known = Sources(scope), known
        self._opened: set[int] = set()
        """The ids of the expressions for objects that Dynamo knows by type, and looks into."""

    def fact(self, question: Expression) -> Fact:
        try:
            return Fact(question, evaluate(question, self.known))
        except (AttributeError, LookupError, TypeError) as error:
            raise Inexpressible(f"Dynamo reads {question}, which is not there") from error

    def facts(self, guards: Sequence[Any], output: Any) -> list[Fact]:
        """In the order of tracing, so that each is asked only where those before it hold."""
        asked: dict[Expression, None] = {}
        given: list[Fact] = []
        typed = (x.originating_source for x in guards if _kind(x) == "TYPE_MATCH")
        self._opened.update(map(id, map(self.sources.expression, typed)))
        for guard in guards:
            if isinstance(check := getattr(guard.create_fn, "check", None), Check):
                given += check.facts
            elif (kind := _kind(guard)) not in (*_OF_MODES, "SHAPE_ENV"):
                found = self._questions(guard, kind, output)
                asked.update((x, None) for x in found if type(x) is Expression)
        return [*map(self.fact, asked), *given]

    def all_facts(self, guards: Sequence[Any], output: Any, code: types.CodeType) -> list[Fact]:
        """Once tracing is over, also those that relate several objects."""
        make, place = self.sources.make, self.sources.expression
        facts = self.facts(guards, output)
        facts += [self.fact(make("keys", place(x))) for x in output.guard_on_key_order]
        tensors = [place(x.originating_source) for x in guards if _is_tensor_guard(x)]
        tensors = [x for x in dict.fromkeys(tensors) if type(self.known[x]) is not nn.Parameter]
        if len(tensors) > 1:
            facts.append(self.fact(make("distinct", *tensors)))
        shapes = (x.code_list or () for x in guards if _kind(x) == "SHAPE_ENV")
        conditions = [text for texts in shapes for text in texts]
        if "_base" not in code.co_names:
            conditions = _without_bases(conditions)
        return facts + [Fact(self.sources.read(text), True) for text in conditions]

    def _questions(self, guard: Any, kind: str, output: Any) -> Iterator[Any]:
        make, place = self.sources.make, self.sources.expression(guard.originating_source)
        value: Any = None if kind == "HASATTR" else self.fact(place).answer
        settings = getattr(guard.create_fn, "keywords", {})
        if kind in _OF_VALUE:
            yield self._of_value(place, value, kind)
        elif kind == "TENSOR_MATCH":
            yield from self._of_tensor(place, value, output, guard.originating_source)
        elif kind == "TYPE_MATCH":
            # A tensor's layout has its type, and a weight's can go into a snapshot.
            is_weight = type(value) is nn.Parameter
            yield make("tensor_layout" if is_weight else "type", place)
        elif kind in ("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"):
            yield make("length", place)
            if not isinstance(value, dict):
                yield make("type", place)
        elif kind in ("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "DICT_VERSION"):
            yield make("keys", place)
            if kind == "DICT_VERSION":
                yield from (make("dict_item", place, key) for key in value)
        elif kind in _OF_MEMBERS:
            yield make("contains", place, settings["key"])
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            yield make("contains", make("namespace", place), settings["attr"])
        elif kind == "HASATTR":
            source = guard.originating_source
            if "attr" in settings:
                yield make("has", place, settings["attr"])
            else:
                yield make("has", self.sources.expression(source.base), source.member)
        elif kind == "DUPLICATE_INPUT":
            yield make("is", place, self.sources.expression(settings["source_b"]))
        elif kind in ("WEAKREF_ALIVE", "NOT_NONE_MATCH"):
            yield make("is", place, None)
        else:
            raise Inexpressible(f"Dynamo guards {name_of(guard.originating_source)} by {kind}")

    def _of_value(self, place: Any, value: Any, kind: str) -> Any:
        make = self.sources.make
        if kind == "CLOSURE_MATCH" and type(value) is types.FunctionType:
            return make("attribute", place, "__code__")
        if type(value) in (list, set) and kind in ("CONSTANT_MATCH", "EQUALS_MATCH"):
            return make("frozen", place)
        if kind == "CLOSURE_MATCH" and id(place) in self._opened:
            # A callable object in the place of a `forward`. What it does has guards of its own.
            return make("type", place)
        if type(value).__weakrefoffset__ and not isinstance(value, _LASTING):
            # A fact must not keep a layer or a weight alive.
            return make("is", place, make("referent", weakref.ref(value)))
        return place

    def _of_tensor(self, place: Any, x: Any, output: Any, source: Any) -> Iterator[Expression]:
        make = self.sources.make
        if type(x) not in (Tensor, nn.Parameter) or x.layout is not torch.strided or x.is_nested:
            raise Inexpressible(f"{name_of(source)} is no plain tensor")
        traced = output.input_source_to_sizes_strides[source]
        fixed = [
            make(read, place, dim)
            for read in ("size", "stride")
            for dim, size in enumerate(traced[read])
            if not isinstance(size, torch.SymInt) or size.node.maybe_as_int() is not None
        ]
        if len(fixed) == 2 * x.dim():
            yield make("tensor_layout", place)
        else:
            yield from (make("tensor_kind", place), *fixed)


def _without_bases(conditions: list[str]) -> list[str]:
    """Dynamo measures the tensor that an input is a view of, even where nothing depends on it."""
    of_bases = [text for text in conditions if "._base." in text]
    if any(text.count("._base.") != len(re.findall(r"\b[LG]\[", text)) for text in of_bases):
        return conditions
    return [text for text in conditions if "._base." not in text]


def _kind(guard: Any) -> str:
    return str(guard.inner_create_fn().__name__)


def _is_tensor_guard(guard: Any) -> bool:
    return _kind(guard) == "TENSOR_MATCH"


def guard_with(check: Check) -> None:
    """Makes the graph that is being traced depend on these facts as well."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def passes(frame: Mapping[str, Any]) -> bool:
        # Dynamo tries and times its guards as it makes them, when these have just been checked.
        return is_compiling() or check(frame["function"], frame["args"], frame["kwargs"])

    def repeated_blocks(builder: Any, guard: Any) -> None:
        reason = ["a layer differs from the one that was traced for it"]
        builder.guard_manager.root.add_lambda_guard(passes, reason, guard.user_stack)

    vars(repeated_blocks)["check"] = check
    install_guard(GlobalStateSource().make_guard(repeated_blocks))


_seen_modes: list[tuple[Callable[[], bool], str]] = []


def modes() -> str | None:
    """Torch's settings on this thread that a graph depends on. None under a function mode."""
    if torch._C._len_torch_function_stack():
        return None
    for is_current, description in _seen_modes:
        if is_current():
            return description
    state = _native.GlobalStateGuard()
    description = f"modes {len(_seen_modes)}"
    if (
        text := getattr(state, "__getstate__", lambda: None)()
    ) is not None:  # Older releases cannot say what they check.
        # Programs and torch's operators read the thread count on each call.
        description = json.dumps(json.loads(text) | {"num_threads": None})
    _seen_modes.append((state.check, description))
    return description


def same_layouts(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether others have the layouts that these have now, and the thread has the same modes."""
    guards = _native.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check
