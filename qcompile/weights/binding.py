"""Supplies a graph's constants on each call, since Dynamo shares a graph between instances."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, UntypedStorage, nn

from ..compiler.planning import Plan, Planner, Roles
from ..kernels.interface import Kernel
from ..torch_internals.tensors import (
    has_forward_gradients,
    local_shard,
    will_be_recomputed,
)
from .calibrated import Calibration, calibrations
from .notes import set_note
from .polling import Polled, Seal, picker, poll
from .progress import with_progress
from .recording import BoundCall, recorded_calls
from .records import Record, clock
from .roles import roles_of
from .store import fold
from .watch import LOCK

auditing: ContextVar[bool] = ContextVar("auditing", default=False)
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

    def __init__(
        self, record: Record, roles: Roles, calibrations: Mapping[int, Calibration]
    ) -> None:
        """`calibrations` is by a weight's position."""
        self.record = record
        self.roles = roles
        self.constants: list[Any] = []
        self.calibrations = calibrations
        places = [record.planner.places[i] for i in record.plan.folds]
        self.folded = sorted({place.weight for place in places if place.weight is not None})
        self._sealed: tuple[Seal, list[Any]] | None = None
        self.references: list[Any] = []

    def release(self) -> None:
        self._sealed, self.constants = None, []

    def arguments(
        self, weights: Sequence[Tensor], storages: Sequence[UntypedStorage]
    ) -> list[Any] | None:
        """What the plan takes after the graph's inputs. None if a weight may have been written."""
        if (sealed := self._sealed) is None or not sealed[0].is_intact(weights, storages):
            return None
        # Another thread may just have armed a wire again, but it has released us first.
        return sealed[1] if self._sealed is sealed else None

    def update(
        self,
        weights: Sequence[Tensor],
        aliases: Sequence[Tensor],
        model: nn.Module | None,
        is_first: bool = False,
    ) -> list[Any]:
        """`is_first` is false for any later weights of a graph, which are an update."""
        planner, plan = self.record.planner, self.record.plan
        self.release()
        polled = poll(weights, aliases, self.folded)
        entries = []
        for index in with_progress(self._unpacked(polled)) if is_first else plan.folds:
            place, kernel = planner.places[index], plan.routes[index].kernel
            assert isinstance(kernel, Kernel)
            assert place.weight is not None
            assert place.view is not None
            cache_dir = planner.config.for_device(place.device.type).cache_dir
            calibration = self.calibrations.get(place.weight)
            entries.append(fold(polled[place.weight], place.view, kernel, cache_dir, calibration))
        self.record.note(weights, entries)
        constants, watches = [x.constant for x in entries], [x.watch for x in polled.values()]
        self.constants = constants
        arguments = [] if plan.lowered is None else plan.lowered.bind(constants)
        for watch in watches:
            watch.users.add(self)
        if all(watch.is_quiet for watch in watches):
            self._sealed = Seal(polled), arguments
        if model is not None and watches:
            exposed = sum(watch.is_exposed for watch in watches)
            set_note(model, "watch", _EXPOSED.format(exposed) if exposed else None)
        return arguments

    def _unpacked(self, polled: Mapping[int, Polled]) -> dict[int, int]:
        """For each place to fold, its number of weights unless another graph has packed them."""
        sizes = {}
        for index in self.record.plan.folds:
            place = self.record.planner.places[index]
            assert place.weight is not None
            assert place.view is not None
            is_packed = bool(polled[place.weight].watch.constants)
            sizes[index] = 0 if is_packed else math.prod(place.view.shape)
        return sizes


class Binder:
    def __init__(
        self,
        planner: Planner,
        plan: Callable[..., Plan],
        as_written: Callable[..., Any],
        model: Callable[[], nn.Module | None],
        as_trained: Callable[..., Any] | None,
        on_bind: Callable[[nn.Module], None],
    ) -> None:
        """`plan` takes the roles. `as_trained` runs calls that must agree with one that trains."""
        self._on_bind = on_bind
        self._plan = plan
        self._plans = functools.cache(plan)
        self._as_trained = as_trained
        self._sharded = planner.sharded
        self.planner = planner
        self._as_written = as_written
        self._model = model
        self._attributes = planner.attributes
        self._pick_weights = picker(planner.weights)
        self._bindings: dict[_Key, _Binding] = {}
        self._has_bound = False
        self.latest_plan: Plan | None = None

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
        if binding is None or (arguments := binding.arguments(weights, storages)) is None:
            binding, arguments = self._bind(weights)
        binding.record.last_call = next(clock)
        if (lowered := binding.record.plan.lowered) is None:
            return self._as_written(*args)
        if auditing.get():
            return self._audit(inputs, weights)
        outputs = lowered.run(*inputs, *arguments)
        if (calls := recorded_calls.get()) is not None:
            now = functools.partial(binding.arguments, weights, storages)
            packed = [weights[position] for position in binding.folded]
            constants = binding.constants
            calls.append(BoundCall(lowered, inputs, arguments, outputs, now, packed, constants))
        return outputs

    def _audit(self, inputs: Sequence[Any], weights: Sequence[Tensor]) -> Any:
        with LOCK:
            binding, _ = self._bind(weights)
            constants, errors = binding.constants, binding.record.errors

        def compare(place: int, result: Tensor, expected: Tensor) -> None:
            squares = ((result.double() - expected.double()).square(), expected.double().square())
            errors.setdefault(place, []).append((float(squares[0].sum()), float(squares[1].sum())))

        lowered = self._plan(binding.roles, compare).lowered
        assert lowered is not None
        return lowered.run(*inputs, *lowered.bind(constants))

    def _bind(self, weights: Sequence[Tensor]) -> tuple[_Binding, list[Any]]:
        with LOCK:
            # These stay on their storages, even if another thread now assigns a weight's `.data`.
            aliases = [weight.data for weight in weights]
            (storages, key), model = _locate(aliases), self._model()
            if (binding := self._bindings.get(key)) is not None:
                return binding, binding.update(weights, aliases, model)
            roles = roles_of(self.planner, weights, model)
            self.latest_plan = self._plans(roles)
            record = Record(self.planner, self.latest_plan, weights, model)
            binding = _Binding(record, roles, calibrations(weights, model))
            arguments = binding.update(weights, aliases, model, is_first=not self._has_bound)
            self._has_bound = True
            drop = functools.partial(_drop, weakref.ref(self), key)
            binding.references = [weakref.ref(storage, drop) for storage in storages]
            self._bindings[key] = binding
            if model is not None:
                self._on_bind(model)
            return binding, arguments


def _drop(binder: "weakref.ref[Binder]", key: _Key, _: object) -> None:
    if (alive := binder()) is not None:
        alive._bindings.pop(key, None)
