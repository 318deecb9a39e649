"""Dynamo says where it found an object with a *source*, which prints as Python. This reads one."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch._guards import Source

from ...facts.expressions import ROOTS, Expression, Inexpressible

_BASE = "base"
_ROOTS = {root.operation: root for root in ROOTS}
_SIGNS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Div: "truediv",
    ast.Mod: "mod", ast.Pow: "pow", ast.USub: "neg", ast.Not: "not_", ast.And: "all", ast.Or: "any",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_FUNCTIONS = {
    "getattr": "attribute",
    "object.__getattribute__": "own_attribute",
    "dict.__getitem__": "dict_item",
    "___odict_getitem": "dict_item",
    "___dataclass_fields": "fields",
    "torch.sym_max": "max",
    "torch.sym_min": "min",
    "torch.sym_float": "float",
    **{name: name for name in ("type", "max", "min", "abs", "int", "float")},
    **{f"math.{name}": name for name in ("floor", "ceil", "trunc")},
}


@functools.lru_cache(4096)
def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        raise Inexpressible(f"Dynamo reads {text}") from None


class Sources:
    """Those of a frame with the globals `scope`. Equal expressions come out as one object."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self._scope = scope
        self._by_name: dict[str, Any] = {}
        self._made: dict[tuple[Any, ...], Expression] = {}

    def make(self, operation: str, *operands: Any) -> Expression:
        key = operation, *((type(x), x) if type(x) in (str, int) else id(x) for x in operands)
        return self._made.get(key) or self._made.setdefault(key, Expression(operation, *operands))

    def expression(self, source: Any) -> Any:
        if (name := name_of(source)) not in self._by_name:
            base = getattr(source, "base", None)
            # A chain of reads has a long name, of which only the last read is new.
            if base is not None and name.count(name_of(base)) == 1:
                last_read = name.replace(name_of(base), _BASE)
                self._by_name[name] = self.read(last_read, self.expression(base))
            else:
                self._by_name[name] = self.read(name)
        return self._by_name[name]

    def read(self, text: str, base: Any = None) -> Any:
        def convert(node: ast.expr) -> Any:
            if isinstance(node, ast.Name) and node.id == _BASE:
                return base
            return self._convert(node, convert)

        return convert(_parse(text))

    def _convert(self, node: ast.expr, convert: Callable[[ast.expr], Any]) -> Any:
        make = self.make
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return -value
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))) if name in _ROOTS:
                return _ROOTS[name]
            case ast.Subscript(ast.Name("G"), ast.Constant(str(name))) if name in self._scope:
                return self._scope[name]
            case ast.Subscript(ast.Call(ast.Attribute(x, "size" | "stride" as read), []), dim):
                return make(read, convert(x), convert(dim))
            case ast.Subscript(
                ast.Call(
                    ast.Name("list"), [ast.Call(ast.Attribute(ast.Name("dict"), "keys"), [x])]
                ),
                index,
            ):
                return make("key_at", convert(x), convert(index))
            case ast.Subscript(x, key):
                return make("item", convert(x), convert(key))
            case ast.Attribute(x, name):
                return make("attribute", convert(x), name)
            case ast.Call(ast.Name("dict"), [ast.Attribute(x, "__dict__")]):
                return make("class_namespace", convert(x))
            case ast.Call(ast.Attribute(x, "storage_offset"), []):
                return make("storage_offset", convert(x))
            case ast.Call(ast.Name(_), [], []) if isinstance(convert(node.func), Expression):
                return make("referent", convert(node.func))
            case ast.Call(function, operands, []) if ast.unparse(function) in _FUNCTIONS:
                return make(_FUNCTIONS[ast.unparse(function)], *map(convert, operands))
            case ast.UnaryOp(sign, x) if type(sign) in _SIGNS:
                return make(_SIGNS[type(sign)], convert(x))
            case ast.BinOp(x, sign, y) if type(sign) in _SIGNS:
                return make(_SIGNS[type(sign)], convert(x), convert(y))
            case ast.BoolOp(sign, operands):
                return make(_SIGNS[type(sign)], *map(convert, operands))
            case ast.Compare(first, signs, rest) if all(type(sign) in _SIGNS for sign in signs):
                sides = list(map(convert, (first, *rest)))
                parts = [make(_SIGNS[type(s)], *sides[i : i + 2]) for i, s in enumerate(signs)]
                return parts[0] if len(parts) == 1 else make("all", *parts)
        raise Inexpressible(f"Dynamo reads {ast.unparse(node)}")


def moved_source(source: Any, moved: dict[Any, Any]) -> Any:
    """`moved` starts with the sources to replace, and gains each one on the way."""
    if source not in moved:
        fields = {x.name: getattr(source, x.name) for x in dataclasses.fields(source)}
        parts = {
            name: moved_source(x, moved) for name, x in fields.items() if isinstance(x, Source)
        }
        moved[source] = dataclasses.replace(source, **parts)
    return moved[source]


def name_of(source: Any) -> str:
    name = source.name
    return str(name() if callable(name) else name)
