"""Divides what a graph needs into what changes from token to token, and what does not.

A whole graph's facts are all that it assumes, and its script is all that a call of it does. So the
call can be repeated without either, if the facts that cannot have changed are the only ones left
out, and the script writes to nothing but objects that the loop owns.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..facts.checking import Fact, checker, known_from
from ..facts.expressions import (
    ARGS,
    KWARGS,
    ROOTS,
    Expression,
    Function,
    Known,
    evaluate,
    in_order,
    substitute,
)
from ..facts.operations import READS
from ..facts.scripts import Script
from ..facts.snapshot import Snapshot
from ..kernels.cpu import native
from ..serving.origins import is_from_a_library

_COUNTS = ("logits_to_keep", "length", "total", "new")
"""With the growing tensors, all that differs between steps. The last three are the cache's."""
_POOL = ("pool", "pages", "scales", "table", "lengths")
"""What also differs between the calls of continuous batching."""
_TRUE_OF_EACH_STEP = ("type", "tensor_kind", "distinct")


class StepScript:
    """Of one graph, while `snapshot` holds. A *frame* is the traced function and its arguments."""

    def __init__(
        self, snapshot: Snapshot, script: Script, growing: Collection[str], frame: tuple[Any, ...]
    ) -> None:
        """`growing` names the keywords that get a new contiguous matrix for each step."""
        (call,) = (step for step in script.steps if step.operation == "graph")
        self._writes = [x for x in script.steps if x is not call and not _is_new(x.operands[0])]
        self._results = _reached(in_order(self._writes), lambda x: x is call or _is_new(x))
        items = in_order([*(fact.question for fact in snapshot.remaining), *call.operands])
        given = _reached(items, lambda x: x is ARGS or x is KWARGS)
        inputs = {i: x for i, x in enumerate(call.operands) if type(x) is Expression}

        self.places = [place for place, item in inputs.items() if item in given]
        """Those of the graph's inputs that come from the call's arguments."""

        def fetching(names: tuple[str, ...]) -> Callable[..., Any]:
            varying = _reached(items, lambda x: x in given and _reads(x, (*growing, *names)))
            quick = _without_calls(items, {x for x in varying if _reads(x, growing)})
            return _fetching(
                [substitute(inputs[place], quick) for place in self.places],
                [
                    Fact(substitute(question, quick), answer)
                    for question, answer in snapshot.remaining
                    if question in varying and question.operation not in _TRUE_OF_EACH_STEP
                ],
            )

        self.given_inputs = fetching(_COUNTS)
        """Takes a frame. Gives None if the graph does not fit its sizes."""
        self.given_inputs_on_any_pool = fetching(_COUNTS + _POOL)
        """The same, for a step whose pages, table and lengths may have other sizes too."""

        self._sweep, self.assumed = _quick_sweep(snapshot)
        """Dicts that the caller must see stay as they are."""
        swept, known = set(map(id, self._sweep() or ())), known_from(*frame)
        own = [item for item in inputs.values() if item not in given]
        unswept = [item for item in own if id(evaluate(item, known)) not in swept]
        self._unswept = _fetching(unswept, []) if unswept else None
        self.has_other_facts = checker([x for x in snapshot.remaining if x.question not in given])
        """Takes a frame, and asks what the snapshot cannot settle, such as of a registry."""

    def own_inputs(self, frame: tuple[Any, ...]) -> list[Any] | None:
        """The model's tensors and its other inputs to the graph. None once it has changed."""
        found: list[Any] | None = self._sweep()
        return found if found is None or self._unswept is None else [*found, *self._unswept(*frame)]

    def changes_only(self, step: object, frame: tuple[Any, ...]) -> bool:
        """Whether each write is to `step`, or puts back the value that is there."""
        known = known_from(*frame)

        def is_harmless(write: Expression) -> bool:
            target, name, value = write.operands
            if (found := evaluate(target, known)) is step:
                return True
            if write in self._results:
                return False
            table = vars(found) if write.operation == "set_attribute" else found
            key = evaluate(name, known)
            return key in table and table[key] is evaluate(value, known)

        return all(map(is_harmless, self._writes))


def _is_new(item: Any) -> bool:
    return type(item) is Expression and item.operation == "new"


def _quick_sweep(snapshot: Snapshot) -> tuple[Callable[[], Any], list[dict[str, Any]]]:
    """Reads attributes from dicts, which is right while the dicts that it returns are unchanged.

    A lookup is slow beside a dict's version, and transformers runs Python for each in a config.
    """
    attributes, namespaces = [], list(snapshot.namespaces)
    entries: dict[int, list[Any]] = {}
    assumed: dict[int, Any] = {}
    for start in range(0, len(snapshot.attributes), 3):
        owner, name, value = row = snapshot.attributes[start : start + 3]
        kind = type(owner)
        if isinstance(owner, PreTrainedConfig) and is_from_a_library(kind):
            assumed[id(owner)] = owner
        elif isinstance(owner, nn.Module) and _is_in_own_dict(owner, name):
            if id(owner) not in entries:
                entries[id(owner)] = [vars(owner), None, []]
                namespaces += owner, vars(owner)
            entries[id(owner)][2] += name, value
        else:
            attributes += row
            continue
        assumed.update((id(base), base) for base in kind.__mro__[:-1])
    dicts = [*snapshot.dicts, *(item for row in entries.values() for item in row)]
    rows = snapshot.types, namespaces, attributes, snapshot.lists, dicts, snapshot.tensors
    sweep = functools.partial(native.module().sweep, *rows, bytearray(8 * len(dicts) // 3))
    read = READS["class_namespace"]
    return sweep, [read(x) if isinstance(x, type) else vars(x) for x in assumed.values()]


def _is_in_own_dict(owner: object, name: str) -> bool:
    kind = type(owner)
    is_plain = kind.__getattribute__ is object.__getattribute__ and not hasattr(kind, name)
    return is_plain and name in vars(owner)


def _reads(item: Expression, names: Collection[str]) -> bool:
    is_read = item.operation in ("attribute", "own_attribute", "item", "dict_item")
    return is_read and type(item.operands[1]) is str and item.operands[1] in names


def _reached(items: list[Expression], is_start: Callable[[Expression], bool]) -> set[Expression]:
    found: set[Expression] = set()
    for item in items:
        if is_start(item) or any(type(x) is Expression and x in found for x in item.operands):
            found.add(item)
    return found


def _without_calls(items: list[Expression], matrices: set[Expression]) -> Known:
    """Reads sizes, and the strides of contiguous matrices, from `shape`."""
    replaced: Known = {}
    for item in items:
        if item.operation == "size" or (
            item.operation == "stride" and item.operands[0] in matrices
        ):
            tensor, dim = item.operands
            shape = Expression("attribute", tensor, "shape")
            if item.operation == "size":
                replaced[item] = Expression("item", shape, dim)
            else:
                replaced[item] = Expression("item", shape, 1) if dim == 0 else 1
    return replaced


def _fetching(items: list[Any], conditions: Iterable[Fact]) -> Callable[..., Any]:
    function = Function(ROOTS)
    for question, answer in conditions:
        function.add(f"if {function.name(question)} != {function.name(answer)}: return None")
    function.add(f"return [{', '.join(list(map(function.name, items)))}]")
    return function.returning(None)
