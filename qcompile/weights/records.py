"""What each graph did with each set of weights, kept for as long as those weights live."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor, UntypedStorage, nn

from ..compiler.planning import Plan, Planner
from ..torch_internals.tensors import local_shard
from . import naming
from .store import Folded, discard, model_tensors

clock = itertools.count()


class _Identity(NamedTuple):
    """Stands for a weak reference to a tensor, which would make `swap_tensors` fail."""

    tensor: int
    storage: "weakref.ref[UntypedStorage]"

    @staticmethod
    def of(tensor: Tensor) -> "_Identity":
        return _Identity(id(tensor), weakref.ref(tensor.untyped_storage()))

    def find(self, tensors: Mapping[int, Tensor]) -> Tensor | None:
        """`tensors` is by id."""
        found = tensors.get(self.tensor)
        return found if found is not None and found.untyped_storage() is self.storage() else None


def _by_id(model: nn.Module | None) -> dict[int, Tensor]:
    return {} if model is None else {id(tensor): tensor for _, tensor in model_tensors(model)}


class Record:
    _all: ClassVar["weakref.WeakSet[Record]"] = weakref.WeakSet()

    def __init__(
        self, planner: Planner, plan: Plan, weights: Sequence[Tensor], model: nn.Module | None
    ) -> None:
        self.planner = planner
        self.plan = plan
        self._identities = list(map(_Identity.of, weights))
        self._asked_about: Callable[[], nn.Module | None] = lambda: None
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
        """Those that the model which `of` found this for has."""
        return self._weights_among(_by_id(self._asked_about()))

    def _weights_among(self, tensors: Mapping[int, Tensor]) -> list[Tensor | None]:
        """Between calls, FSDP swaps the tensors that ran for their shards."""
        weights = [identity.find(tensors) for identity in self._identities]
        if self.model is not None and (model := self.model()) is not None:
            held = dict(model.named_parameters(remove_duplicate=False))
            for position, name in enumerate(self._names):
                if name in held and (shard := local_shard(held[name])) is not held[name]:
                    weights[position] = shard
        return weights

    def note(self, weights: Sequence[Tensor], folded: Sequence[Folded]) -> None:
        self._identities = list(map(_Identity.of, weights))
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
        own = _by_id(model)
        found = [
            record
            for record in list(Record._all)
            if any(id(weight) in own for weight in record._weights_among(own))
            or (not record._identities and record.model is not None and record.model() is model)
        ]
        for record in found:
            record._asked_about = weakref.ref(model)
        found.sort(key=lambda record: record.last_call)
        return [record for record in found if record.planner.config == found[-1].planner.config]
