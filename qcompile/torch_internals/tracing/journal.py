"""What Dynamo has done so far in a trace: the nodes it made, and the objects it changed."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx import Node


class Change(NamedTuple):
    """To an object, which Dynamo knows by its *variable*."""

    variable: Any
    attribute: str | None
    """None for a change to a container's items."""
    before: Any
    """The attribute's variable. None if the trace had not set it yet."""
    is_by_cache: bool


class Mark(NamedTuple):
    nodes: int
    changes: int


class Journal:
    def __init__(self, output: Any) -> None:
        self.output = output
        self.nodes: list[Node] = []
        self.changes: list[Change] = []
        self.is_in_cache = False
        """Whether a method of a cache is being traced."""
        self.on_node: Callable[[Node], None] | None = None

    def mark(self) -> Mark:
        return Mark(len(self.nodes), len(self.changes))

    def note_node(self, node: Node) -> None:
        if node.op != "placeholder":
            self.nodes.append(node)
            if self.on_node is not None:
                self.on_node(node)

    def note_change(self, variable: Any, attribute: str | None) -> None:
        before = self._pending(variable, attribute)
        self.changes.append(Change(variable, attribute, before, self.is_in_cache))

    def _pending(self, variable: Any, attribute: str | None) -> Any:
        return self.output.side_effects.store_attr_mutations.get(variable, {}).get(attribute)

    def is_as_at(self, mark: Mark, roots: Iterable[Any], but_for_caches: bool) -> bool:
        """Whether all that code given `roots` could reach is as it was. Its locals do not count."""
        first: dict[tuple[int, str | None], Change] = {}
        for change in self.changes[mark.changes :]:
            if not (but_for_caches and change.is_by_cache):
                first.setdefault((id(change.variable), change.attribute), change)
        changed = [change.variable for change in first.values() if not self._is_undone(change)]
        if not changed:
            return True
        reached: set[int] = set()
        self.visit_shared(lambda variable: reached.add(id(variable)), roots)
        return reached.isdisjoint(map(id, changed))

    def visit_shared(self, visit: Callable[[Any], None], roots: Iterable[Any]) -> None:
        """Visits the roots, the objects older than the trace that it changed, and all they hold."""
        older = {id(c.variable): c.variable for c in self.changes if _is_older(c.variable)}
        effects = self.output.side_effects
        VariableTracker.visit(visit, [*roots, *older.values()], side_effects=effects)

    def _is_undone(self, change: Change) -> bool:
        variable, name, before, _ = change
        if name is None or (now := self._pending(variable, name)) is None:
            return False
        if before is None and _is_older(variable) and variable.source is not None:
            if now.source is not None and now.source == AttrSource(variable.source, name):
                return True
            own = getattr(getattr(variable, "value", None), "__dict__", {})
            return name in own and _is_constant(now, own[name])
        is_constant = type(before) is ConstantVariable
        return now is before or (is_constant and _is_constant(now, before.value))

    def is_modified(self, value: object) -> bool:
        effects = self.output.side_effects
        variable = effects.id_to_variable.get(id(value))
        return variable is not None and bool(effects.is_modified(variable))

    def restart(self, reason: str) -> NoReturn:
        """Traces the frame again from its start."""
        self.output.root_tx.speculation_log.clear()
        raise RestartAnalysis(restart_reason=reason)


def _is_older(variable: Any) -> bool:
    """Than the trace."""
    return isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)


def _is_constant(variable: Any, value: object) -> bool:
    if type(variable) is not ConstantVariable:
        return False
    return type(variable.value) is type(value) and bool(variable.value == value)
