"""The calls around a plan's programs, as expressions. Only operators have a name there."""

import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..facts.expressions import Expression, Function, Inexpressible, in_order
from ..facts.operations import BUILDS
from ..passes.graph import nodes, sites

INPUTS = Expression("inputs")

_OF_FILES = {"from_file", "save", "_print"}
_CASTS = {"float", "double", "half", "bfloat16", "long", "int", "bool", "type"}
_OF_SIZES = {"sym_max", "sym_min", "sym_int", "sym_float", "sym_not", "sym_sum", "_check"}
_OF_NUMBERS = {
    *"add sub mul floordiv truediv mod pow matmul neg invert and_ or_ xor not_".split(),  # noqa: SIM905
    *"iadd isub imul itruediv iand ior eq ne lt le gt ge getitem setitem".split(),  # noqa: SIM905
}
_CANONICAL = {function.__name__: function for function in nodes.CANONICAL}


def _is_aten(name: str) -> bool:
    return name not in _OF_FILES and not name.startswith("__") and hasattr(torch.ops.aten, name)


def _operator(family: str, name: str) -> Any:
    """None for anything that is no operator on tensors and sizes."""
    if family == "Tensor":
        return getattr(Tensor, name, None) if _is_aten(name) or name in _CASTS else None
    if family in ("torch", "functional"):
        found = getattr(torch if family == "torch" else F, name, None)
        is_function = isinstance(found, types.BuiltinFunctionType | types.FunctionType)
        return found if is_function and (_is_aten(name) or name in _OF_SIZES) else None
    if family in ("aten", "qcompile"):
        packet, _, overload = name.partition(".")
        found = None if packet in _OF_FILES else getattr(getattr(torch.ops, family), packet, None)
        return getattr(found, overload, None) if overload else found
    if family == "operator":
        return getattr(operator, name) if name in _OF_NUMBERS else None
    if family == "operands":
        return found if hasattr(found := getattr(sites, name, None), "_fields") else None
    return _CANONICAL.get(name) if family == "node" else None


def _name_of(target: Any) -> str:
    if isinstance(target, str):
        names = [f"Tensor.{target}"]
    else:
        own = getattr(target, "__name__", "")
        families = "node", "operands", "operator", "torch", "functional", "Tensor"
        names = [*(f"{family}.{own}" for family in families), str(target)]
    for name in names:
        found = _operator(*name.partition(".")[::2])
        if found is not None and (found is target or isinstance(target, str)):
            return name
    raise Inexpressible(f"its graph calls {getattr(target, '__name__', target)}")


def _function(operation: str) -> Callable[..., Any] | None:
    """An operation is an operator's name, and then the keywords of its last operands."""
    name, *keywords = operation.split()
    if name == "program":
        return lambda program, *arguments: program(*arguments)
    function: Callable[..., Any] | None = _operator(*name.partition(".")[::2])
    if function is None or not keywords:
        return function
    count = len(keywords)
    return lambda *x: function(*x[:-count], **dict(zip(keywords, x[-count:], strict=True)))


class Operations:
    """Those that `to_expressions` may give."""

    def __contains__(self, name: object) -> bool:
        is_plain = name in ("item", "attribute", "tuple", "list", "slice")
        return is_plain or _function(str(name)) is not None


def to_expressions(graph: Graph) -> list[Any]:
    """Of a lowered graph: each call in order, and last the result."""
    made: dict[Node, Expression] = {}

    def operand(item: Any) -> Any:
        if isinstance(item, Node):
            return made[item]
        if isinstance(item, slice):
            return Expression("slice", *map(operand, (item.start, item.stop, item.step)))
        if hasattr(item, "_fields"):
            return Expression(_name_of(type(item)), *map(operand, item))
        if isinstance(item, tuple | list):
            return Expression("tuple" if isinstance(item, tuple) else "list", *map(operand, item))
        if callable(item):
            raise Inexpressible("its graph calls a kernel outside a program")
        return item

    calls = []
    for node in graph.nodes:
        target, args = node.meta.get("canonical", (node.target, node.args))
        if node.op == "placeholder":
            made[node] = Expression("item", INPUTS, len(made))
        elif node.op == "output":
            calls.append(operand(args[0]))
        else:
            name = "program" if "program" in node.meta else _name_of_call(node, target)
            operands = map(operand, (*args, *node.kwargs.values()))
            made[node] = Expression(" ".join([name, *node.kwargs]), *operands)
            calls.append(made[node])
    return calls


def _name_of_call(node: Node, target: Any) -> str:
    if node.op not in ("call_function", "call_method"):
        raise Inexpressible(f"its graph holds {node.target}")
    return "attribute" if target is getattr else _name_of(target)


def to_function(calls: list[Any]) -> Callable[..., Any]:
    """Takes the inputs of the graph that they came from."""
    names = {call.operation for call in in_order(calls)} - BUILDS.keys()
    found = {name: function for name in names if (function := _function(name)) is not None}
    run = Function([INPUTS], found)
    for call in calls:
        run.name(call)
    function = run.returning(calls[-1], frees=True)
    return lambda *inputs: function(inputs)
