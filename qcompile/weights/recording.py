"""Lets a caller repeat a graph's call without binding it again, while no weight changes."""

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ..compiler.lowering import Lowered
from .polling import Seal, poll
from .watch import LOCK

_GENERATION = operator.attrgetter("generation")


class BoundCall(NamedTuple):
    lowered: Lowered
    inputs: Sequence[Any]
    arguments: list[Any]
    """What `lowered.run` took after the inputs."""
    outputs: Sequence[Any]
    current_arguments: Callable[[], list[Any] | None]
    """Gives `arguments` until a packed weight may have been written."""
    packed: Sequence[Tensor]
    """Those weights. Each run reads all other tensors anew."""
    constants: Sequence[Any]
    """What `arguments` were made from, for as long as they are current."""


recorded_calls: ContextVar[list[BoundCall] | None] = ContextVar("recorded_calls", default=None)
"""While this is a list, each call of a graph is added to it."""


class Unwritten:
    """Whether nothing has written to some tensors, by torch, since this was made."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._storages: list[UntypedStorage] = list(map(Tensor.untyped_storage, tensors))
        with LOCK:
            polled = poll(tensors, [x.data for x in tensors], range(len(tensors)))
            self._seal, self._watches = Seal(polled), [x.watch for x in polled.values()]
            self._generations = list(map(_GENERATION, self._watches))
        self.is_exposed = any(watch.is_exposed for watch in self._watches)
        """Whether they can also be written without torch."""

    def __bool__(self) -> bool:
        # Another thread's poll may have armed a wire again, but it has raised the generation first.
        is_intact = self._seal.is_intact(self._tensors, self._storages)
        return is_intact and list(map(_GENERATION, self._watches)) == self._generations
