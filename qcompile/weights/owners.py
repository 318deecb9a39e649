"""What the modules above a layer do with it, as their code says.

Many reach past a layer's `forward`, as in `x.to(self.head.weight.dtype)`. Running them would take
an input, and would show only the paths that it takes.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_TRUE_OF_PACKED = ("device", "requires_grad")


class Use(NamedTuple):
    calls: bool
    """Whether they name the layer itself, and not just its tensors."""
    reads_weight: bool
    """Whether they need its weight to be a float matrix."""


def use_by_owners(model: nn.Module, path: str) -> Use:
    steps = tuple(path.split("."))
    calls = reads_weight = False
    for depth in range(len(steps)):
        owner: type = type(model.get_submodule(".".join(steps[:depth])))
        # A chain may start anywhere on the way down, as from a loop over a list of blocks.
        for way in (steps[start:] for start in range(depth, len(steps))):
            use = _uses(owner).get(way, Use(False, False))
            calls, reads_weight = calls or use.calls, reads_weight or use.reads_weight
    return Use(calls, reads_weight)


def is_named_from_above(model: nn.Module, name: str) -> bool:
    """Whether they reach into a module for this parameter of it."""
    steps = tuple(name.split("."))
    owners: list[type] = [
        type(model.get_submodule(".".join(steps[:i]))) for i in range(len(steps) - 1)
    ]
    return any(
        steps[-2:] in set(itertools.pairwise(way)) for owner in owners for way in _uses(owner)
    )


@functools.lru_cache(maxsize=256)
def _uses(owner: type) -> dict[tuple[str, ...], Use]:
    """What the code would do to a layer at each `("a", "b")` for which it has `x.a.b`."""
    called, read = set(), set()
    for code in _reachable_code(owner):
        # By transformers' convention, code that expects packed weights compares with this dtype.
        expects_packed = "int8" in code.co_names
        for chain in _attribute_chains(code):
            called.add(chain[:-1] if chain[-1] == "forward" else chain)
            if "weight" in chain and chain[-1] not in _TRUE_OF_PACKED and not expects_packed:
                read.add(chain[: chain.index("weight")])
    return {way: Use(way in called, way in read) for way in called | read}


def _attribute_chains(code: CodeType) -> Iterator[tuple[str, ...]]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for is_attribute, run in itertools.groupby(steps, lambda step: step.opname in _LOADS):
        if is_attribute:
            yield tuple(step.argval for step in run)


def _reachable_code(owner: type) -> Iterator[CodeType]:
    """That of `forward`, and of the methods and properties that it names, in turn."""
    names, pending = {"forward"}, ["forward"]
    while pending:
        name = pending.pop()
        for member in (vars(base).get(name) for base in owner.__mro__):
            wrapped: Any = member.fget if isinstance(member, property) else member
            function = inspect.unwrap(wrapped)
            for code in _with_inner_code(function.__code__) if inspect.isfunction(function) else ():
                yield code
                pending += set(code.co_names) - names
                names.update(code.co_names)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
