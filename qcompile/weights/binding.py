"""Supplies a graph's constants on each call, since Dynamo shares a graph between instances."""

import functools
import logging
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.planning import Plan, Planner
from ..reports.explaining import explain
from ..torch_internals.tensors import has_forward_gradients, local_shard, will_be_recomputed
from .calibrated import Calibration, calibrations
from .marks import marks_for
from .records import Record, clock
from .store import fold
from .watch import LOCK, Watch

auditing: ContextVar[bool] = ContextVar("auditing", default=False)
_log = logging.getLogger("qcompile")


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]


class _Binding:
    """One set of weights, and the constants that they had at an epoch."""

    def __init__(self, record: Record, calibrations: Mapping[int, Calibration]) -> None:
        """`calibrations` is by a weight's position."""
        self.record = record
        self.calibrations = calibrations
        places = [record.planner.places[i] for i in record.plan.folds]
        self.pick_folded = _picker(sorted({p.weight for p in places if p.weight is not None}))
        self.current: tuple[int, list[Any]] = -1, []
        self.identity: list[tuple[int, Any]] = []
        self.references: list[Any] = []

    def release(self) -> None:
        self.current = -1, []

    def update(self, weights: Sequence[Tensor]) -> list[Any]:
        planner, plan = self.record.planner, self.record.plan
        entries = []
        for index in plan.folds:
            place, kernel = planner.places[index], plan.routes[index].kernel
            assert kernel is not None
            assert place.weight is not None
            assert place.view is not None
            cache_dir = planner.config.for_device(place.device.type).cache_dir
            calibration = self.calibrations.get(place.weight)
            entries.append(fold(weights[place.weight], place.view, kernel, cache_dir, calibration))
            entries[-1].users.add(self)
        self.record.note(entries)
        self.record.inputs = [weakref.ref(weight) for weight in weights]
        constants = [entry.constant for entry in entries]
        self.current = Watch.epoch, constants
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
        self._pick_weights = _picker(planner.weights)
        device = planner.places[0].device if planner.places else torch.device("cpu")
        self._address, _, self._is_marked = marks_for(device)
        self._bindings: dict[tuple[int, ...], _Binding] = {}

    def __call__(self, *args: Any) -> Any:
        if has_forward_gradients():
            return self._as_written(*args)
        if self._as_trained is not None and will_be_recomputed():
            return self._as_trained(*args)
        inputs = args + self._attributes
        if self._sharded:
            inputs += tuple(local_shard(inputs[position]) for position in self._sharded)
        weights = self._pick_weights(inputs)
        binding = self._bindings.get(tuple(map(self._address, weights)))
        epoch, constants = (-1, []) if binding is None else binding.current
        # The marks come first: another thread raises the epoch before it marks.
        if (
            binding is None
            or not all(map(self._is_marked, binding.pick_folded(weights)))
            or epoch != Watch.epoch
        ):
            del constants
            binding, constants = self._bind(weights, binding)
        record = binding.record
        record.last_call = next(clock)
        run = _comparison(record).run if auditing.get() else record.plan.run
        return self._as_written(*args) if run is None else run(*inputs, *constants)

    def _bind(
        self, weights: Sequence[Tensor], binding: _Binding | None
    ) -> tuple[_Binding, list[Any]]:
        with LOCK:
            binding = binding or self._bindings.get(tuple(map(self._address, weights)))
            if binding is not None:
                return binding, binding.update(weights)
            model = self._model()
            record = Record(self._planner, self._planner.plan(weights, model), weights, model)
            binding = _Binding(record, calibrations(weights, model))
            constants = binding.update(weights)
            # Only now, because watching a mapped weight moves it.
            self._keep(binding, weights)
            if model is not None and _log.isEnabledFor(logging.INFO):
                _log.info("%s", explain(model))
            return binding, constants

    def _keep(self, binding: _Binding, weights: Sequence[Tensor]) -> None:
        """Keeps a binding until one of its weights' storages is freed or gets other memory."""
        key, storages = tuple(map(self._address, weights)), [w.untyped_storage() for w in weights]
        binding.identity = [
            (id(s), w.storage_offset()) for s, w in zip(storages, weights, strict=True)
        ]
        for old_key, old in list(self._bindings.items()):
            if old.identity == binding.identity:
                self._bindings.pop(old_key, None)
        drop = functools.partial(_drop, weakref.ref(self), key)
        binding.references = [weakref.ref(storage, drop) for storage in storages]
        self._bindings[key] = binding


def _drop(binder: "weakref.ref[Binder]", key: tuple[int, ...], _: object) -> None:
    if (alive := binder()) is not None:
        alive._bindings.pop(key, None)


def _comparison(record: Record) -> Plan:
    def compare(place: int, result: Tensor, expected: Tensor) -> None:
        error = (result.double() - expected.double()).square().sum()
        record.errors.setdefault(place, []).append(
            (float(error), float(expected.double().square().sum()))
        )

    return record.planner.plan_comparison(record.plan, compare)
