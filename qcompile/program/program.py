"""The program itself. `records.to_plain` and `from_plain` take it to JSON and back."""

import functools
from dataclasses import dataclass

from .repeats import Repeat
from .steps.step import Step
from .values import Role, Value


@dataclass(frozen=True, eq=False)
class Program:
    symbols: int
    """How many integers a call gives, for the sizes that vary."""
    values: tuple[Value, ...]
    body: tuple[Step | Repeat, ...]

    @functools.cached_property
    def steps(self) -> list[Step]:
        """In order, with each repeat written out."""
        return [
            s for part in self.body for s in (part.steps() if isinstance(part, Repeat) else [part])
        ]

    def numbers(self, *roles: Role) -> list[int]:
        """Those of the values that have these roles, role by role."""
        return [n for role in roles for n, value in enumerate(self.values) if value.role == role]

    def having(self, role: Role) -> list[Value]:
        return [value for value in self.values if value.role == role]
