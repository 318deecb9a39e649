"""Supplies a graph's constants on each call, since Dynamo shares a graph between instances."""

import functools
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, UntypedStorage, nn

from ..compiler.planning import Plan, Planner
from ..passes.graph.values import example
from ..torch_internals.tensors import (
    forget_real_tensors,
    has_forward_gradients,
    local_shard,
    will_be_recomputed,
)
from .calibrated import Calibration, calibrations
from .notes import set_note
from .polling import Seal, picker, poll
from .records import Record, clock
from .store import fold
from .watch import LOCK

auditing: ContextVar[bool] = ContextVar("auditing", default=False)
_log = logging.getLogger("qcompile")
_Key = tuple[int, ...]
_EXPOSED = (
    "Every call checksums {} of the weights, since they can be written without torch: they are in "
    "shared or NumPy's memory, or have a NumPy view, or are mapped from a file and held by other "
    "tensors too, such as a kept state_dict()."
)


def _locate(weights: Sequence[Tensor]) -> tuple[list[UntypedStorage], _Key]:
    """The key holds for as long as the storages are kept."""
    storages = list(map(Tensor.untyped_storage, weights))
    return storages, (*map(id, storages), *map(Tensor.storage_offset, weights))  # type: ignore[arg-type]


class _Binding:
    """One set of weights, and their constants."""

    def __init__(self, record: Record, calibrations: Mapping[int, Calibration]) -> None:
        """`calibrations` is by a weight's position."""
        self.record = record
        self.calibrations = calibrations
        places = [record.planner.places[i] for i in record.plan.folds]
        self._folded = sorted({place.weight for place in places if place.weight is not None})
        self._sealed: tuple[Seal, list[Any]] | None = None
        self.references: list[Any] = []

    def release(self) -> None:
        self._sealed = None

    def constants(
        self, weights: Sequence[Tensor], storages: Sequence[UntypedStorage]
    ) -> list[Any] | None:
        """None if a weight may have been written. Takes no lock."""
        if (sealed := self._sealed) is None or not sealed[0].is_intact(weights, storages):
            return None
        # Another thread may just have armed a wire again, but it has released us first.
        return sealed[1] if self._sealed is sealed else None

    def update(
        self, weights: Sequence[Tensor], aliases: Sequence[Tensor], model: nn.Module | None
    ) -> list[Any]:
        planner, plan = self.record.planner, self.record.plan
        self.release()
        polled = poll(weights, aliases, self._folded)
        entries = []
        for index in plan.folds:
            place, kernel = planner.places[index], plan.routes[index].kernel
            assert kernel is not None
            assert place.weight is not None
            assert place.view is not None
            cache_dir = planner.config.for_device(place.device.type).cache_dir
            calibration = self.calibrations.get(place.weight)
            entries.append(fold(polled[place.weight], place.view, kernel, cache_dir, calibration))
        self.record.note(weights, entries)
        constants, watches = [x.constant for x in entries], [x.watch for x in polled.values()]
        for watch in watches:
            watch.users.add(self)
        if all(watch.is_quiet for watch in watches):
            self._sealed = Seal(polled), constants
        if model is not None and watches:
            exposed = sum(watch.is_exposed for watch in watches)
            set_note(model, "watch", _EXPOSED.format(exposed) if exposed else None)
        return constants


class Binder:
    def __init__(
        self,
        planner: Planner,
        as_written: Callable[..., Any],
        model: Callable[[], nn.Module | None],
        as_trained: Callable[..., Any] | None,
    ) -> None:
        """`as_trained` runs the calls that must agree with a call that has gradients."""
        self._as_trained = as_trained
        self._sharded = planner.captured.sharded
        self._planner = planner
        self._as_written = as_written
        self._model = model
        self._attributes = planner.captured.attributes
        self._pick_weights = picker(planner.weights)
        self._bindings: dict[_Key, _Binding] = {}
        forget_real_tensors(map(example, planner.captured.graph.find_nodes(op="placeholder")))

    def __call__(self, *args: Any) -> Any:
        if has_forward_gradients():
            return self._as_written(*args)
        if self._as_trained is not None and will_be_recomputed():
            return self._as_trained(*args)
        inputs = args + self._attributes
        if self._sharded:
            inputs += tuple(local_shard(inputs[position]) for position in self._sharded)
        weights = self._pick_weights(inputs)
        storages, key = _locate(weights)
        binding = self._bindings.get(key)
        if binding is None or (constants := binding.constants(weights, storages)) is None:
            binding, constants = self._bind(weights)
        record = binding.record
        record.last_call = next(clock)
        run = _comparison(record).run if auditing.get() else record.plan.run
        return self._as_written(*args) if run is None else run(*inputs, *constants)

    def _bind(self, weights: Sequence[Tensor]) -> tuple[_Binding, list[Any]]:
        with LOCK:
            # These stay on their storages, even if another thread now assigns a weight's `.data`.
            aliases = [weight.data for weight in weights]
            (storages, key), model = _locate(aliases), self._model()
            if (binding := self._bindings.get(key)) is not None:
                return binding, binding.update(weights, aliases, model)
            record = Record(self._planner, self._planner.plan(weights, model), weights, model)
            binding = _Binding(record, calibrations(weights, model))
            constants = binding.update(weights, aliases, model)
            drop = functools.partial(_drop, weakref.ref(self), key)
            binding.references = [weakref.ref(storage, drop) for storage in storages]
            self._bindings[key] = binding
            if model is not None and _log.isEnabledFor(logging.INFO):
                from ..reports.explaining import explain

                _log.info("%s", explain(model))
            return binding, constants


def _drop(binder: "weakref.ref[Binder]", key: _Key, _: object) -> None:
    if (alive := binder()) is not None:
        alive._bindings.pop(key, None)


def _comparison(record: Record) -> Plan:
    def compare(place: int, result: Tensor, expected: Tensor) -> None:
        error = (result.double() - expected.double()).square().sum()
        record.errors.setdefault(place, []).append(
            (float(error), float(expected.double().square().sum()))
        )

    return record.planner.plan_comparison(record.plan, compare)
