"""Checks a program from outside, so that native code stays within the memory that it is given."""

import functools
from collections.abc import Sequence
from typing import Any

from .program import Program
from .records import rebuild, views
from .sizes import Polynomial, Size, evaluate, product, terms_of
from .values import MOST_DIMENSIONS, ProgramError, View, extent, require

_LARGEST = 2**48
"""Of any size or offset. No machine addresses more, and sums of these cannot overflow."""


class Checked:
    """Checks what holds for all sizes at once, and keeps the rest for `check_sizes`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._counts: set[Size] = set()
        """Zero makes a call empty, and it then runs on the reference."""
        self._elements: set[Size] = set()
        self._bounds: dict[Size, str] = {}
        """What must not be negative, and the fault if it is."""
        try:
            self._check_values()
            self._check_steps()
        except (IndexError, ZeroDivisionError) as error:
            raise ProgramError(f"the program refers to what it does not have: {error}") from None
        self.check_sizes = functools.lru_cache(1024)(self._check_sizes)

    def _check_layout(self, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> None:
        self._elements.add(product(shape))
        require(len(shape) == len(strides), f"{shape} cannot have the strides {strides}")
        self._counts.update(shape)
        for size in (*shape, *strides, offset):
            self._check_symbols(size)
            self._bounds.setdefault(size, "a size is negative")

    def _check_symbols(self, size: Size) -> None:
        known = range(self.program.symbols)
        valid = all(term and all(s in known for s in term[1:]) for term in terms_of(size))
        require(valid, f"a size has a symbol past the program's {len(known)}")

    def _check_values(self) -> None:
        for value in self.program.values:
            self._check_layout(value.shape, value.strides, 0)
            self._bounds.setdefault(value.extent, "a size is negative")

    def _check_steps(self) -> None:
        values = self.program.values
        written = set(self.program.numbers("input", "weight", "constant"))
        for step in self.program.steps:
            rebuild(step, self._check_record)
            found = list(views(step))
            for view, use in found:
                require(0 <= view.value < len(values), f"there is no value {view.value}")
                value = values[view.value]
                require(view.dtype is value.dtype, f"value {view.value} is no {view.dtype}")
                end = view.offset + extent(view.shape, view.strides)
                self._bounds.setdefault(value.extent - end, f"a view passes the end of {value}")
                if use == "result":
                    require(value.role in ("output", "scratch"), f"a step writes to {value}")
                else:
                    require(
                        view.value in written, f"value {view.value} is read before it is written"
                    )
            results = {view.value for view, use in found if use == "result"}
            reads = {view.value for view, use in found if use != "result"}
            require(not results & reads, "a step overwrites its own input")
            written |= results
            step.check()
            self._bounds |= step.bounds()
        require(written.issuperset(self.program.numbers("output")), "an output is never written")

    def _check_record(self, record: Any) -> Any:
        if isinstance(record, View):
            require(0 < record.rank <= MOST_DIMENSIONS, f"a view has {record.rank} dimensions")
            self._check_layout(record.shape, record.strides, record.offset)
            return record
        for field in vars(record).values():
            if isinstance(field, Polynomial | int):
                self._check_symbols(field)
                self._bounds.setdefault(field + _LARGEST // 2, "a number is too low")
        return record

    def _check_sizes(self, symbols: tuple[int, ...]) -> bool:
        """Returns whether every view has an element, without which native code must not run."""
        count = self.program.symbols
        require(len(symbols) == count, f"the program takes {count} sizes, got {len(symbols)}")
        if any(evaluate(size, symbols) == 0 for size in self._counts):
            return False
        for size, fault in self._bounds.items():
            found = evaluate(size, symbols)
            require(found >= 0, f"{fault}, with the sizes {list(symbols)}")
            require(found <= _LARGEST, f"a size of {found} is over the limit of {_LARGEST}")
        most = max((evaluate(size, symbols) for size in self._elements), default=0)
        require(most < 2**62, f"a view of {most} elements cannot be counted")
        return True
