"""Describes an object so that another process can tell whether its own is the same."""

import enum
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
import xxhash

from .checking import Fact
from .expressions import Expression, Inexpressible, in_order

_BY_TEXT = (
    type(None), type(Ellipsis), bool, int, float, complex, str, bytes, range,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
_NATIVE = (type(len), type(dict.get), type(object.__init__))
_PATCHED_BY_DYNAMO = {"__init__", "__setstate__"}
"""In `nn.Module`, once a process first compiles."""


class Descriptions:
    """A function is described by its bytecode, and a class by its methods and those it inherits."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        """All that have gone into a description."""
        self._known: dict[int, tuple[Any, str]] = {}

    def digest(self, values: Iterable[Any]) -> str:
        return xxhash.xxh3_128_hexdigest("\0".join(map(self._of, values)).encode(errors="replace"))

    def _of(self, value: Any) -> str:
        if type(value) in _BY_TEXT:
            return ascii(value)
        if id(value) not in self._known:
            # A function may be within its own closure.
            self._known[id(value)] = value, "itself"
            self._known[id(value)] = value, self.digest(self._parts(value))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, enum.Enum):
            return type(value), value.name, value.value
        if isinstance(value, tuple):
            return type(value).__name__, *value
        if type(value) is frozenset:
            return "frozenset", *sorted(map(self._of, value))
        if type(value) is slice:
            return "slice", value.start, value.stop, value.step
        if type(value) is CodeType:
            return self._code(value)
        if type(value) is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if isinstance(value, _NATIVE) and _is_unbound(value):
            return "native", getattr(value, "__module__", None), value.__qualname__
        if type(value).__name__ in ("OpOverload", "OpOverloadPacket"):
            return "operator", str(value)
        raise Inexpressible(f"it depends on which {type(value).__name__} object it was given")

    def _code(self, code: CodeType) -> Iterable[Any]:
        self.codes.add(code)
        signature = code.co_flags, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return (
            code.co_code,
            getattr(code, "co_exceptiontable", b""),
            code.co_consts,
            signature,
            names,
        )

    def _function(self, function: FunctionType) -> Iterable[Any]:
        """With the functions that it wraps. Facts cover any other value that a trace has read."""
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held += [cell.cell_contents for cell in function.__closure__ or () if _is_full(cell)]
        wrapped = [x for x in held if type(x) is FunctionType]
        return function.__globals__.get("__name__"), function.__code__, *wrapped

    def _class(self, kind: type) -> Iterable[Any]:
        yield from (kind.__module__, kind.__qualname__, *kind.__bases__)
        for name, member in sorted(vars(kind).items()):
            function = getattr(member, "fget" if type(member) is property else "__func__", member)
            is_patched = kind is torch.nn.Module and name in _PATCHED_BY_DYNAMO
            if type(function) is FunctionType and not is_patched:
                yield from (name, function)


def _is_unbound(function: Any) -> bool:
    """One that pybind11 made is bound to its own record, and is found in its module."""
    home = sys.modules.get(getattr(function, "__module__", None) or "")
    is_listed = getattr(home, function.__name__, None) is function
    return is_listed or isinstance(getattr(function, "__self__", None), ModuleType | type | None)


def _is_full(cell: Any) -> bool:
    return bool(cell != CellType())


def without_identities(facts: Iterable[Fact]) -> list[Fact]:
    """A trace that took a module's `id` depends only on which of such modules are the same one."""
    kept, first = [], dict[int, Expression]()
    for fact in facts:
        if not isinstance(module := _referent(fact), torch.nn.Module):
            kept.append(fact)
            continue
        place = fact.question.operands[0]
        same = Expression("is", place, first.setdefault(id(module), place))
        kept += Fact(Expression("type", place), type(module)), Fact(same, True)
    operands = (x for item in in_order(fact.question for fact in kept) for x in item.operands)
    if any(type(x) is int and x in first for x in operands):
        raise Inexpressible("it looks up a module by its id")
    return [*kept, Fact(Expression("distinct", *first.values()), True)] if first else kept


def _referent(fact: Fact) -> Any:
    match fact:
        case Fact(Expression(operation="is", operands=(_, Expression() as other)), True):
            is_given = other.operation == "referent" and type(other.operands[0]) is weakref.ref
            return other.operands[0]() if is_given else None
    return None


def modules_of(codes: Iterable[CodeType]) -> list[str]:
    by_file = {
        vars(x).get("__file__"): name
        for name, x in list(sys.modules.items())
        if isinstance(x, ModuleType)
    }
    files = {code.co_filename for code in codes}
    if missing := files - by_file.keys():
        raise Inexpressible(f"it runs code from {min(missing)}, which is no module's file")
    return sorted(by_file[file] for file in files)


def digest_of_files(paths: Iterable[str | Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        digest.update(xxhash.xxh3_128_digest(Path(path).read_bytes()))
    return digest.hexdigest()
