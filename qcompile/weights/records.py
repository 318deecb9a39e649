"""What each graph did with each set of weights, kept for as long as those weights live."""

import itertools
import weakref
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from ..compiler.planning import Plan, Planner
from ..torch_internals.tensors import local_shard
from . import naming
from .store import Folded, discard, model_tensors

clock = itertools.count()


class Record:
    _all: ClassVar["weakref.WeakSet[Record]"] = weakref.WeakSet()

    def __init__(
        self, planner: Planner, plan: Plan, weights: Sequence[Tensor], model: nn.Module | None
    ) -> None:
        self.planner = planner
        self.plan = plan
        self.inputs = [weakref.ref(weight) for weight in weights]
        names = {} if model is None else naming.tensor_names(model)
        self._names = [names.get(id(weight), [""])[0] for weight in weights]
        self.model = None if model is None else weakref.ref(model)
        self.sizes: dict[int, int] = {}
        """The bytes of each folded place's constant."""
        self.errors: dict[int, list[tuple[float, float]]] = {}
        """From an audit: each place's squared error and squared norm, per call."""
        self.last_call = next(clock)
        Record._all.add(self)

    @property
    def weights(self) -> list[Tensor | None]:
        """The model's own tensors. Between calls, FSDP swaps those that ran for their shards."""
        weights = [weight() for weight in self.inputs]
        if self.model is not None and (model := self.model()) is not None:
            held = dict(model.named_parameters(remove_duplicate=False))
            for position, name in enumerate(self._names):
                if name in held and (shard := local_shard(held[name])) is not held[name]:
                    weights[position] = shard
        return weights

    def note(self, folded: Sequence[Folded]) -> None:
        self.sizes = {
            place: entry.nbytes for place, entry in zip(self.plan.folds, folded, strict=True)
        }

    @staticmethod
    def forget_all() -> None:
        Record._all.clear()

    @staticmethod
    def forget(model: nn.Module) -> None:
        while records := Record.of(model):
            Record._all -= set(records)
        discard(model)

    @staticmethod
    def of(model: nn.Module) -> list["Record"]:
        """Those of a model's latest config, oldest call first."""
        own = {id(tensor) for _, tensor in model_tensors(model)}
        found = [
            record
            for record in list(Record._all)
            if any(id(weight) in own for weight in record.weights)
            or (not record.inputs and record.model is not None and record.model() is model)
        ]
        found.sort(key=lambda record: record.last_call)
        return [record for record in found if record.planner.config == found[-1].planner.config]
