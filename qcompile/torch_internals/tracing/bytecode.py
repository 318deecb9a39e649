"""The code that Dynamo puts around a graph, as a list of expressions.

That code fetches the graph's inputs, builds the result and repeats the trace's changes to objects.
It has no branch, so running it once on stand-ins shows all that it does.
"""

import builtins
import dis
import re
from collections import OrderedDict
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

from ...facts.expressions import ROOTS, Expression, Inexpressible
from ...facts.scripts import Script

_UNSEEN = re.compile("IS_OP|JUMP.*IF|STORE_GLOBAL|DELETE_GLOBAL|DEREF|IMPORT|MAKE_FUNCTION")
"""Instructions that a stand-in would not notice."""


def read_script(code: CodeType, scope: Mapping[str, Any]) -> Script:
    for number in set(code.co_code[::2]):
        if _UNSEEN.search(dis.opname[number]):
            raise Inexpressible(f"Dynamo's code has {dis.opname[number]}")
    recorder = _Recorder()
    found = {**vars(builtins), **scope}
    names = {
        name: _StandIn(recorder, _GRAPH if name.startswith("__compiled_fn") else found[name])
        for name in code.co_names
        if name in found
    }
    try:
        result = FunctionType(code, names)(*(_StandIn(recorder, root) for root in ROOTS))
    except (AttributeError, TypeError) as error:
        raise Inexpressible(f"Dynamo's code needs real objects: {error}") from error
    return Script(recorder.steps, recorder.operand(result))


_GRAPH = object()
_NEW = OrderedDict.__new__, dict.__new__, object.__new__


def _is_fixed(value: Any) -> bool:
    """Guards hold the graph to such objects, so they need not be looked up again."""
    return isinstance(value, ModuleType | type) or (callable(value) and hasattr(value, "__name__"))


class _StandIn:
    """For an expression, or for an object that is known."""

    def __init__(self, recorder: "_Recorder", item: Any) -> None:
        object.__setattr__(self, "parts", (recorder, item))

    def __getattribute__(self, name: str) -> Any:
        recorder, item = _parts(self)
        if isinstance(item, ModuleType | type):
            found = getattr(item, name)
            if _is_fixed(found) or name == "__mro__":
                return _StandIn(recorder, found)
        return _StandIn(recorder, Expression("attribute", item, name))

    def __getitem__(self, key: Any) -> "_StandIn":
        recorder, item = _parts(self)
        if type(item) is tuple or (type(item) is dict and _is_fixed(item.get(key))):
            return _StandIn(recorder, item[key])
        return _StandIn(recorder, Expression("item", item, recorder.operand(key)))

    def __call__(self, *args: Any) -> Any:
        recorder, item = _parts(self)
        return recorder.call(item, args)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Inexpressible(f"the call sets the attribute {name}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Inexpressible("the call changes or builds an unusual object")

    __bool__ = __iter__ = __format__ = __setitem__ = __eq__ = __hash__ = _refuse


def _parts(stand_in: _StandIn) -> tuple["_Recorder", Any]:
    parts: tuple[_Recorder, Any] = object.__getattribute__(stand_in, "parts")
    return parts


class _Recorder:
    def __init__(self) -> None:
        self.steps: list[Expression] = []
        self._containers: dict[int, tuple[Any, Expression]] = {}

    def operand(self, value: Any) -> Any:
        if type(value) is _StandIn:
            return _parts(value)[1]
        if type(value) not in (tuple, list, dict):
            return value
        if id(value) not in self._containers:
            items = [x for pair in value.items() for x in pair] if type(value) is dict else value
            built = Expression(type(value).__name__, *map(self.operand, items))
            self._containers[id(value)] = value, built
        return self._containers[id(value)][1]

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        from torch._dynamo import utils

        if function is OrderedDict and [*map(type, args)] == [dict]:
            return OrderedDict(args[0])
        operands = list(map(self.operand, args))
        first = operands[0] if operands else None
        is_new = type(first) is Expression and first.operation == "new"
        name = getattr(function, "__name__", None)
        if function is _GRAPH:
            return self._step("graph", operands)
        if function is utils.object_setattr_ignore_descriptor:
            return self._step("set_attribute", operands)
        if function in (OrderedDict.__setitem__, dict.__setitem__) and is_new:
            return self._step("set_item", operands)
        if function in (OrderedDict.clear, dict.clear) and is_new and not self._has_items(first):
            return None
        if function is type and is_new:
            return _StandIn(self, first.operands[0])  # type: ignore[union-attr]
        is_own_new = type(function) is Expression and function.operands == (first, "__new__")
        if len(args) == 1 and (is_own_new or function in _NEW):
            return _StandIn(self, Expression("new", first))
        if function is utils.call_size:
            return _StandIn(self, Expression("size", *operands))
        if function is utils.dict_keys_getitem:
            return _StandIn(self, Expression("key_at", *operands))
        if function is getattr(utils, "dict_getitem", dict.__getitem__):
            return _StandIn(self, Expression("dict_item", *operands))
        is_update = type(function) is Expression and function.operands[1:] == ("update",)
        if is_update and [*map(type, args)] == [dict]:
            for pair in args[0].items():
                self._step("set_item", [function.operands[0], *map(self.operand, pair)])
            return None
        raise Inexpressible(f"the call's result or its changes need {name or 'a method'}")

    def _step(self, operation: str, operands: list[Any]) -> _StandIn:
        self.steps.append(Expression(operation, *operands))
        return _StandIn(self, self.steps[-1])

    def _has_items(self, target: Any) -> bool:
        return any(x.operation == "set_item" and x.operands[0] is target for x in self.steps)
