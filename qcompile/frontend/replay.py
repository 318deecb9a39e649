"""Repeats a decoding step by running its graph alone, which saves a millisecond of Python.

A step is recorded while it runs in the usual way, and only if that call did nothing but run one
graph. The replay then holds for as long as all that the graph assumes does: see `step_script`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..compiler.unread.first_sequences import bind_for_first_sequences
from ..program.provider import Bound
from ..serving.cache import KVCache
from ..serving.decoding.inputs import Inputs, growing_names
from ..serving.step import Pool, Step
from ..serving.transformers_internals import CACHE
from ..torch_internals.dynamo import may_call_directly
from ..torch_internals.tensors import address
from ..torch_internals.tracing.guards import modes, same_layouts
from ..weights.recording import BoundCall, Unwritten
from .shortcuts import Shortcut
from .step_script import StepScript
from .unchanged import Unchanged

_PASSES_PER_FULL_CHECK = 32
"""Where no callback runs. A full check takes a tenth as long as a small model's pass."""


class NoReplay(Exception):
    """Says why."""


@dataclass
class Recording:
    """Of one call of the model."""

    cache: KVCache
    is_chain: bool
    calls: list[BoundCall] = field(default_factory=list)
    found: "Found | str" = "the call left the pages"


class Found(NamedTuple):
    """What a step was about to run."""

    shortcut: Shortcut
    script: StepScript
    frame: tuple[Any, tuple[()], dict[str, Any]]
    """The function, its positional arguments and its keywords."""
    step: Step
    surroundings: Unchanged
    """What decides that the model's call leads to the graph."""
    own: list[Any]
    """As `StepScript.own_inputs`."""


class Replay:
    """As `serving.decoding.passes.Replay`."""

    def __init__(
        self, config: Any, recording: Recording, inputs: dict[str, Any], outputs: Any,
        has_callbacks: bool,
    ) -> None:  # fmt: skip
        if isinstance(found := recording.found, str):
            raise NoReplay(found)
        self.graph: Any
        self.graph, self._script, self._frame, self._step, self._surroundings = found[:5]
        self._cache, self._has_callbacks = recording.cache, has_callbacks
        self.store, self._pool = self._cache.store, self._cache.pool
        self._call = _only_call(recording.calls, outputs)
        names, kwargs = growing_names(config), self._frame[2]
        if self._pool is None or not self._cache.is_all_closed():
            raise NoReplay("the call left the pages")
        if has_callbacks and inputs[CACHE] is not self._cache and not self._cache.is_temporary:
            raise NoReplay("a callback could edit the cache of the encoder's keys")
        for name, value in kwargs.items():
            if isinstance(value, Tensor) and name not in names and value is not inputs.get(name):
                raise NoReplay(f"{name} is made anew for each token")
        self.capacity, self._ids_name = self.store.capacity, names[0]
        self._inputs, self._last = Inputs(config, kwargs), self._step.new - 1
        self._arguments = [*self._call.inputs, *self._call.arguments]
        self._own, self._checks = found.own, 0
        self._identities = list(map(id, self._own))
        self._tensors = [x for x in self._own if isinstance(x, Tensor)]
        # While these are held, no other tensor can come to lie at the same address.
        self._storages = list(map(Tensor.untyped_storage, self._tensors))
        packed = set(map(id, self._call.packed))
        self._unpacked = [x for x in self._tensors if id(x) not in packed]
        self._unpacked_addresses = list(map(address, self._unpacked))
        self._packed_addresses = list(map(address, self._call.packed))
        self._has_layouts = same_layouts(self._tensors)
        self._unwritten: Unwritten | None = None

    @functools.cached_property
    def why_no_chain(self) -> str | None:
        """Once asked, a callback's write to any weight ends the replay, and with it the chain."""
        outline = self._call.lowered.outline
        if calls := [name for names in outline.calls for name in names]:
            return f"{calls[0]} runs as written, and may give a token other bits in a chain"
        if self._has_callbacks:
            unwritten = Unwritten(self._unpacked)
            if unwritten.is_exposed:
                return "a callback could write to the weights unseen"
            self._unwritten = unwritten
        return None

    def is_current(self, thoroughly: bool = False) -> bool:
        """Without callbacks only another thread can change the model, and at no particular token.

        Then a pass looks only at the memory that it reads, and some passes at all the rest.
        """
        self._checks += 1
        period = 1 if self._has_callbacks or thoroughly else _PASSES_PER_FULL_CHECK
        return (
            self._call.current_arguments() is self._call.arguments
            and list(map(address, self._unpacked)) == self._unpacked_addresses
            and self.store.pool is self._pool
            and (self._checks % period > 0 or self._is_all_else_as_before())
        )

    def _is_all_else_as_before(self) -> bool:
        own = self._script.own_inputs(self._frame) if self._surroundings else None
        return (
            own is not None
            and list(map(id, own)) == self._identities
            and list(map(address, self._call.packed)) == self._packed_addresses
            and self._has_layouts(*self._tensors)
            and self._script.has_other_facts(*self._frame)
            and may_call_directly()
            and modes() == self.graph.modes
            and not self.graph.is_dropped()
            and (self._cache.is_temporary or self._cache.is_all_closed())
            and (self._unwritten is None or bool(self._unwritten))
        )

    def run(self, ids: Tensor, skipped: int) -> Tensor | None:
        store, step, count = self.store, self._step, ids.shape[1]
        if (total := store.length + count) > self.capacity:
            return None
        kwargs = self._inputs.after(skipped - self._last, count)
        kwargs[self._ids_name] = ids
        step.lengths[:] = total
        if not self._take_inputs(self._script.given_inputs, kwargs, count, total):
            return None
        return self._run(self._arguments)

    def run_on(
        self, pool: Pool, lengths: Tensor, changed: dict[str, Any], wanted: int
    ) -> Tensor | None:
        step, fetch = self._step, self._script.given_inputs_on_any_pool
        step.pages, step.scales, step.table = self.store.pool = self._pool = pool
        step.lengths = lengths
        (rows, new), total = changed[self._ids_name].shape, changed["attention_mask"].shape[1]
        if not self._take_inputs(fetch, changed, new, total):
            return None
        if wanted < rows and (program := self._for_first_sequences) is not None:
            return self._run([*self._arguments[:-1], program(wanted)])
        return self._run(self._arguments)

    @functools.cached_property
    def _for_first_sequences(self) -> Callable[[int], Bound] | None:
        return bind_for_first_sequences(self._call.lowered.parts, self._call.constants)

    def _take_inputs(
        self, fetch: Callable[..., Any], changed: dict[str, Any], new: int, total: int
    ) -> bool:
        """Returns whether the graph fits them."""
        store, step = self.store, self._step
        step.new, step.total, store.length, store.step = new, total, total - new, step
        try:
            given = fetch(self._frame[0], (), self._frame[2] | changed)
        finally:
            store.step = None
        for place, value in zip(self._script.places, given or (), strict=False):
            self._arguments[place] = value
        return given is not None

    def _run(self, arguments: list[Any]) -> Tensor:
        logits: Tensor = self._call.lowered.run(*arguments)[0]
        self.store.length = self._step.total
        self.graph.credit += 1
        return logits


def _only_call(calls: list[BoundCall], outputs: Any) -> BoundCall:
    if len(calls) != 1 or len(calls[0].outputs) != 1 or calls[0].outputs[0] is not outputs.logits:
        raise NoReplay("the call is not one quantized graph that gives only logits")
    if calls[0].current_arguments() is None:
        raise NoReplay("each call has to checksum a weight")
    return calls[0]._replace(outputs=())
