"""Splits Dynamo's guards into a snapshot of the objects that they read, and the rest.

The guards are a tree. Each edge reads an object from its parent: an attribute, an item, its type.
Each node has checks on its object. If an edge gives the same object as before, then a check that
depends only on which object it is gives the same answer. So the snapshot lists the edges, and what
the checks see of a dict or a list. Any other edge or check stays with Dynamo.
"""

import ast
import functools
import gc
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_native: Any = torch._C._dynamo.guards

_IDENTITY_CHECKS = {"TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH"}
_KEY_CHECKS = {"DICT_CONTAINS", "DICT_LENGTH", "LENGTH_CHECK"}
_ATTRIBUTE_EDGES = {
    "CodeGuardAccessor": "__code__",
    "ClosureGuardAccessor": "__closure__",
    "FuncDefaultsGuardAccessor": "__defaults__",
    "FuncKwDefaultsGuardAccessor": "__kwdefaults__",
    "TypeMROGuardAccessor": "__mro__",
}
_INDEX_EDGES = {"TupleGetItemGuardAccessor", "ListGetItemGuardAccessor", "GetItemGuardAccessor"}
_CONSTANTS = (int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_HEAP_TYPE = 1 << 9
_UNKNOWN = object()


@dataclass
class Snapshot:
    """Flat lists of rows, for csrc/runtime/snapshot.h. It holds no weight, so offloading works."""

    types: list[Any] = field(default_factory=list)
    """An object, and its type."""
    namespaces: list[Any] = field(default_factory=list)
    """An object, and its `__dict__`."""
    attributes: list[Any] = field(default_factory=list)
    """An object, a name, and the value."""
    lists: list[Any] = field(default_factory=list)
    """A list, and a copy of it."""
    dicts: list[Any] = field(default_factory=list)
    """A dict, its keys if a check sees them all, and the keys and values that edges read."""
    tensors: list[Any] = field(default_factory=list)
    """A dict, and the key of a tensor."""


@dataclass(frozen=True)
class SplitGuards:
    """The guards pass if the snapshot holds and both functions return true."""

    snapshot: Snapshot
    check_tensors: Callable[..., bool]
    """Takes the snapshot's tensors, and checks their types, sizes and strides."""
    check_rest: Callable[[dict[str, Any]], bool]
    """Takes the frame's arguments."""


def split_guards(guards: Any, name: str, value: Any, scope: dict[str, Any]) -> SplitGuards | None:
    """For a function with globals `scope`, whose argument `name` is always `value`.

    None if the guards on those do not pass, as when another thread has just made a change.
    """
    walk = _Walk()
    roots = {f"L[{name!r}]": value, "G": scope}
    for node in guards.root.get_child_managers():
        walk.visit(node, roots.get(node.get_source(), _UNKNOWN), ())
    walk.relate()
    if not walk.passes:
        return None
    kept = walk.kept | {guards.root.get_source()}
    rest = guards.root.clone_manager(lambda node: node.get_source() in kept)
    tensors = _native.TensorGuards(
        *walk.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    walk.snapshot.dicts = [item for row in walk.dicts.values() for item in row]
    return SplitGuards(walk.snapshot, tensors.check, rest.check)


class _Walk:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.dicts: dict[int, list[Any]] = {}
        self.tensors: list[Tensor] = []
        self.kept: set[str] = set()
        """The sources of the nodes that Dynamo goes on checking, and of those on the way there."""
        self.passes = True
        self._aliases: dict[Any, list[tuple[Any, tuple[str, ...]]]] = defaultdict(list)
        self._rows: set[tuple[int, ...]] = set()

    def visit(self, node: Any, value: Any, path: tuple[str, ...]) -> None:
        """`value` is the node's object, if the snapshot sees to it that it stays so."""
        path = (*path, node.get_source())
        if value is _UNKNOWN:
            self.kept.update(path)
        elif _can_change_type(value):
            self._add_row(self.snapshot.types, value, type(value))
        for check in node.get_leaf_guards():
            if _kind(check) == "OBJECT_ALIASING":
                self._aliases[check].append((value, path))
            elif value is not _UNKNOWN:
                if (seen := self._seen_by(check, value)) is _UNKNOWN:
                    self.kept.update(path)
                else:
                    self.passes &= check(seen)
        for child, found in self._children(node, value):
            self.visit(child, _UNKNOWN if isinstance(found, Tensor) else found, path)

    def relate(self) -> None:
        """A check that two objects are one stays with Dynamo if either of them does."""
        for ends in self._aliases.values():
            if any(value is _UNKNOWN for value, _ in ends):
                self.kept.update(source for _, path in ends for source in path)
            else:
                self.passes &= all(value is ends[0][0] for value, _ in ends)

    def _seen_by(self, check: Any, value: Any) -> Any:
        """The value as the snapshot holds it for this check."""
        kind = _kind(check)
        if kind in _IDENTITY_CHECKS or (kind == "EQUALS_MATCH" and _is_constant(value)):
            return value
        if kind in _KEY_CHECKS and type(value) in (dict, OrderedDict):
            return dict.fromkeys(self._keys(value))
        if kind == "LENGTH_CHECK" and type(value) in (list, tuple):
            return self._items(value)
        if kind == "NO_HASATTR" and self._lacks(value, _absent_attribute(check)):
            return value
        return _UNKNOWN

    def _lacks(self, module: Any, name: str | None) -> bool:
        """Whether it is in none of the places where torch looks for a module's attribute."""
        if name is None or not isinstance(module, nn.Module):
            return False
        lookups = "__getattribute__", "__getattr__"
        if any(self._attribute(type(module), n) is not getattr(nn.Module, n) for n in lookups):
            return False
        own = self._namespace(module)
        places = [own, *(self._entry(own, n) for n in ("_parameters", "_buffers", "_modules"))]
        places += map(_class_namespace, self._attribute(type(module), "__mro__"))
        return all(type(p) in (dict, OrderedDict) and name not in self._keys(p) for p in places)

    def _children(self, node: Any, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(node, _native.DictGuardManager):
            # Such a node also checks the number of keys.
            keys = self._keys(value) if isinstance(value, dict) else []
            for index, (of_key, of_value) in node.get_key_value_managers().items():
                key = keys[index] if index < len(keys) else _UNKNOWN
                if of_key is not None:
                    yield of_key, key
                if of_value is not None and not self._add_tensor(of_value, value, key):
                    yield of_value, self._entry(value, key)
        for edge, child in zip(node.get_accessors(), node.get_child_managers(), strict=True):
            kind, _, operand = edge.repr().removesuffix(")").partition("(")
            if value is _UNKNOWN:
                yield child, _UNKNOWN
            elif kind != "DictGetItemGuardAccessor":
                yield child, self._follow(value, kind, operand)
            elif not self._add_tensor(child, value, key := _literal(operand)):
                yield child, self._entry(value, key)

    def _follow(self, value: Any, edge: str, operand: str) -> Any:
        if edge == "GetAttrGuardAccessor" or edge in _ATTRIBUTE_EDGES:
            return self._attribute(value, _ATTRIBUTE_EDGES.get(edge, operand))
        if edge in _INDEX_EDGES and type(value) in (list, tuple) and operand.isdigit():
            items = self._items(value)
            return items[int(operand)] if int(operand) < len(items) else _UNKNOWN
        if edge == "TypeGuardAccessor":
            return type(value)
        if edge == "TypeDictGuardAccessor" and isinstance(value, type):
            return _class_namespace(value)
        if edge == "GetGenericDictGuardAccessor":
            return self._namespace(value)
        return _UNKNOWN

    def _namespace(self, value: Any) -> Any:
        try:
            namespace = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return _UNKNOWN
        if type(namespace) is not dict:
            return _UNKNOWN
        self._add_row(self.snapshot.namespaces, value, namespace)
        return namespace

    def _attribute(self, value: Any, name: str) -> Any:
        # The commonest edge, and a dict's version is far cheaper to check than a lookup.
        if type(value) is ModuleType and name in vars(value) and not name.startswith("__"):
            return self._entry(vars(value), name)
        found, again = (getattr(value, name, _UNKNOWN) for _ in range(2))
        # A bound method, for one, is a new object each time.
        if found is _UNKNOWN or found is not again or isinstance(found, Tensor):
            return _UNKNOWN
        self._add_row(self.snapshot.attributes, value, sys.intern(name), found)
        return found

    def _add_row(self, rows: list[Any], *row: Any) -> None:
        if (key := (id(rows), *map(id, row))) not in self._rows:
            self._rows.add(key)
            rows += row

    def _items(self, sequence: Any) -> Any:
        if type(sequence) is tuple:
            return sequence
        self.snapshot.lists += sequence, (items := list(sequence))
        return items

    def _row(self, mapping: dict[Any, Any]) -> list[Any]:
        return self.dicts.setdefault(id(mapping), [mapping, None, []])

    def _keys(self, mapping: dict[Any, Any]) -> list[Any]:
        if (row := self._row(mapping))[1] is None:
            row[1] = list(dict.keys(mapping))
        keys: list[Any] = row[1]
        return keys

    def _entry(self, mapping: Any, key: Any) -> Any:
        found = _lookup(mapping, key)
        if found is not _UNKNOWN and not isinstance(found, Tensor):
            self._row(mapping)[2] += key, found
        return found

    def _add_tensor(self, node: Any, mapping: Any, key: Any) -> bool:
        """Any tensor of the same layout may take the place of one that is checked for no more."""
        tensor = _lookup(mapping, key)
        if type(tensor) not in (Tensor, nn.Parameter) or node.get_accessors():
            return False
        checks = [check for check in node.get_leaf_guards() if not _is_mark_check(check)]
        if not {"TENSOR_MATCH"} <= set(map(_kind, checks)) <= {"TENSOR_MATCH", "TYPE_MATCH"}:
            return False
        self.passes &= all(check(tensor) for check in checks)
        self.snapshot.tensors += mapping, key
        self.tensors.append(tensor)
        return True


def _kind(check: Any) -> str:
    return type(check).__name__


def _absent_attribute(check: Any) -> str | None:
    """The name in a check such as `not hasattr(L['x'], 'name')  # where`."""
    found = re.match(r"[^#]*hasattr\([^#]*, '(\w+)'\)", check.verbose_code_parts()[0])
    return found[1] if found else None


def _is_mark_check(check: Any) -> bool:
    """The marks of `mark_dynamic` ask for another graph. They do not make this one wrong."""
    return _kind(check) == "DIMENSION_DYNAMIC_MARKING_GUARD" or (
        _kind(check) == "NO_HASATTR" and _absent_attribute(check) == "_dynamo_dynamic_indices"
    )


def _class_namespace(kind: type) -> Any:
    """The dict behind the read-only view."""
    return gc.get_referents(vars(kind))[0]


def _lookup(mapping: Any, key: Any) -> Any:
    is_plain = isinstance(mapping, dict) and type(key) in (str, int)
    return dict.get(mapping, key, _UNKNOWN) if is_plain else _UNKNOWN


@functools.lru_cache(1024)
def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return _UNKNOWN


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _can_change_type(value: Any) -> bool:
    """Python refuses to assign `__class__` on instances of other built-in types."""
    return bool(type(value).__flags__ & _HEAP_TYPE) or isinstance(value, ModuleType)
