"""Settles facts about a model once, and lists what must stay the same for them to stay true.

A question is a chain of reads: an attribute, an item, a type. While each read gives the same
object, so does the chain. A snapshot lists the reads, for one native sweep to repeat. Questions
about a call's arguments, and reads that the sweep cannot vouch for, remain to be asked each time.
"""

import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .checking import Fact, is_answer
from .expressions import ARGS, FUNCTION, KWARGS, Expression, Known
from .operations import ARITHMETIC, READS

_HEAP_TYPE = 1 << 9
_UNKNOWN = object()


class Snapshot:
    """Flat lists of rows, for csrc/runtime/snapshot.h. It holds no weight, so offloading works."""

    def __init__(self, facts: Iterable[Fact], function: Any) -> None:
        self.types: list[Any] = []
        """An object, and its type."""
        self.namespaces: list[Any] = []
        """An object, and its `__dict__`."""
        self.attributes: list[Any] = []
        """An object, a name, and the value."""
        self.lists: list[Any] = []
        """A list, and a copy of it."""
        self.tensors: list[Any] = []
        """A dict, and the key of a tensor. Any other of the same layout may take its place."""
        self.layouts: list[Any] = []
        """One for each of the tensors."""
        self.remaining: list[Fact] = []
        self.passes = True
        """Whether the facts that it settles are true."""
        self._dicts: dict[int, list[Any]] = {}
        self._rows: set[tuple[int, ...]] = set()
        self._listed: dict[int, tuple[Any, ...]] = {}
        self._settled: Known = {FUNCTION: function, ARGS: ARGS, KWARGS: KWARGS}
        for question, answer in facts:
            if type(found := self._settle(question)) is not Expression:
                self.passes &= is_answer(found, answer)
            elif not self._add_tensor(found, answer):
                self.remaining.append(Fact(found, answer))
        self.dicts = [item for row in self._dicts.values() for item in row]
        """A dict, its keys if a fact sees them all, and the keys and values that are read."""

    def _settle(self, item: Any) -> Any:
        """The item's value, or else an expression that starts from the values that are settled."""
        if type(item) is not Expression:
            return item
        if item not in self._settled:
            operands, found = list(map(self._settle, item.operands)), _UNKNOWN
            if Expression not in map(type, operands):
                found = self._read(item.operation, *operands)
            if found is _UNKNOWN or isinstance(found, Tensor):
                found = Expression(item.operation, *operands)
            self._settled[item] = found
        return self._settled[item]

    def _read(self, operation: str, value: Any, *rest: Any) -> Any:
        if _can_change_type(value):
            self._add_row(self.types, value, type(value))
        reader = _READERS.get(operation)
        if reader is not None:
            return reader(self, value, *rest)
        if operation in ("type", "is") or (operation == "referent" and type(value) is weakref.ref):
            return READS[operation](value, *rest)
        if operation in ARITHMETIC and all(type(x) in (int, bool) for x in (value, *rest)):
            return READS[operation](value, *rest)
        if operation in ("length", "keys", "key_at", "contains", "frozen"):
            return self._measure(operation, value, *rest)
        return _UNKNOWN

    def _measure(self, operation: str, container: Any, *rest: Any) -> Any:
        # These two ask `dict` itself, whatever a subclass overrides.
        asks_dict = isinstance(container, dict) and operation in ("key_at", "contains")
        if asks_dict or type(container) in (dict, OrderedDict, defaultdict):
            keys = self._keys(container)
            if operation == "key_at" and rest[0] >= len(keys):
                return _UNKNOWN
        elif type(container) in (list, tuple) and operation in ("length", "frozen"):
            if self._items(container) is not container:
                return _UNKNOWN
        else:
            return _UNKNOWN
        return READS[operation](container, *rest)

    def _has(self, value: Any, name: str) -> Any:
        if self._attribute(value, name) is not _UNKNOWN:
            return True
        return False if self._lacks(value, name) else _UNKNOWN

    def _lacks(self, module: Any, name: str) -> bool:
        """Whether it is in none of the places where torch looks for a module's attribute."""
        if not isinstance(module, nn.Module):
            return False
        lookups = "__getattribute__", "__getattr__"
        if any(self._attribute(type(module), n) is not getattr(nn.Module, n) for n in lookups):
            return False
        own = self._namespace(module)
        places = [own, *(self._entry(own, n) for n in ("_parameters", "_buffers", "_modules"))]
        places += map(self._class_namespace, self._attribute(type(module), "__mro__"))
        return all(type(p) in (dict, OrderedDict) and name not in self._keys(p) for p in places)

    def _namespace(self, value: Any) -> Any:
        try:
            namespace = READS["namespace"](value)
        except AttributeError:
            return _UNKNOWN
        if type(namespace) is not dict:
            return _UNKNOWN
        self._add_row(self.namespaces, value, namespace)
        return namespace

    def _class_namespace(self, kind: Any) -> Any:
        return READS["class_namespace"](kind) if isinstance(kind, type) else _UNKNOWN

    def _attribute(self, value: Any, name: str) -> Any:
        # The commonest read, and a dict's version is far cheaper to check than a lookup.
        if type(value) is ModuleType and name in vars(value) and not name.startswith("__"):
            return self._entry(vars(value), name)
        found, again = (getattr(value, name, _UNKNOWN) for _ in range(2))
        # A bound method, for one, is a new object each time.
        if found is _UNKNOWN or found is not again or isinstance(found, Tensor):
            return _UNKNOWN
        self._add_row(self.attributes, value, sys.intern(name), found)
        return found

    def _item(self, container: Any, key: Any) -> Any:
        if type(container) in (list, tuple) and type(key) is int:
            items = self._items(container)
            return items[key] if -len(items) <= key < len(items) else _UNKNOWN
        return self._entry(container, key) if _reads_as_dict(container) else _UNKNOWN

    def _add_row(self, rows: list[Any], *row: Any) -> None:
        if (key := (id(rows), *map(id, row))) not in self._rows:
            self._rows.add(key)
            rows += row

    def _items(self, sequence: Any) -> Any:
        """The sequence, or an empty one if a copy of it would keep tensors alive."""
        if type(sequence) is list:
            if any(isinstance(item, Tensor) for item in sequence):
                return ()
            self.lists += sequence, list(sequence)
        return sequence

    def _row(self, mapping: dict[Any, Any]) -> list[Any]:
        return self._dicts.setdefault(id(mapping), [mapping, None, []])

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

    def _add_tensor(self, question: Expression, answer: Any) -> bool:
        place = question.operands[0] if question.operation == "tensor_layout" else None
        if type(place) is not Expression or place.operation != "item":
            return False
        mapping, key = place.operands
        if not _reads_as_dict(mapping) or not isinstance(found := _lookup(mapping, key), Tensor):
            return False
        # Torch's check of layouts takes each tensor only once.
        if id(found) in self._listed:
            return self._listed[id(found)] == (id(mapping), key, answer)
        self._listed[id(found)] = id(mapping), key, answer
        self.tensors += mapping, key
        self.layouts.append(answer)
        return True


_READERS: dict[str, Callable[..., Any]] = {
    "attribute": Snapshot._attribute,
    "has": Snapshot._has,
    "item": Snapshot._item,
    "dict_item": Snapshot._entry,
    "namespace": Snapshot._namespace,
    "class_namespace": Snapshot._class_namespace,
}


def _reads_as_dict(value: Any) -> bool:
    return getattr(type(value), "__getitem__", None) is dict.__getitem__


def _lookup(mapping: Any, key: Any) -> Any:
    is_plain = isinstance(mapping, dict) and type(key) in (str, int)
    return dict.get(mapping, key, _UNKNOWN) if is_plain else _UNKNOWN


def _can_change_type(value: Any) -> bool:
    """Python refuses to assign `__class__` on instances of other built-in types."""
    return bool(type(value).__flags__ & _HEAP_TYPE) or isinstance(value, ModuleType)
