"""All that a call does around its graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .checking import Fact
from .expressions import ARGS, KWARGS, ROOTS, Expression, Function, Inexpressible, in_order
from .operations import BUILDS, WRITES


class Script(NamedTuple):
    steps: list[Expression]
    """The graph's call, as the operation `graph`, and each write. A write reads what was before."""
    result: Any

    def function(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """Takes the roots."""
        function = Function(ROOTS, {"graph": graph})
        for item in in_order([*self.steps, self.result]):
            if item.operation not in WRITES:
                function.name(item)
        for step in self.steps:
            function.name(step)
        return function.returning(self.result)


def local_part(script: Script) -> tuple[Script, list[Fact]]:
    """The script less its writes to globals and to the model, and facts under which they are idle.

    A library may set a flag for the time of a call, and Dynamo then writes back its old value.
    """
    steps, facts = [], []
    for step in script.steps:
        if step.operation not in WRITES or _is_the_calls(step.operands[0]):
            steps.append(step)
            continue
        target, name, value = step.operands
        if step.operation == "set_attribute" and type(value) is not Expression:
            facts.append(Fact(Expression("attribute", target, name), value))
        elif getattr(value, "operation", None) != "attribute" or value.operands != (target, name):
            raise Inexpressible(f"the call changes {name}")
    return Script(steps, script.result), facts


def _is_the_calls(item: Any) -> bool:
    """Whether it is new, or was reached from an argument by plain attributes and items."""
    if type(item) is not Expression:
        return False
    if item.operation in ("attribute", "item"):
        owner, name = item.operands
        return not str(name).startswith("__") and _is_the_calls(owner)
    return item in (ARGS, KWARGS) or item.operation in BUILDS
