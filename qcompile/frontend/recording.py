"""Watches a decoding step run in the usual way, to learn whether it can be replayed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..facts.expressions import Inexpressible
from ..facts.snapshot import Snapshot
from ..serving.cache import own_cache
from ..serving.decoding.inputs import growing_names
from ..serving.decoding.passes import NoChain
from ..serving.transformers_internals import CACHE
from ..torch_internals.dynamo import is_torch_compiled
from ..torch_internals.modules import HOOKS, global_hooks
from ..weights.recording import recorded_calls
from .forward import CompiledForward
from .replay import Found, NoReplay, Recording, Replay
from .shortcuts import Shortcut
from .step_script import StepScript
from .unchanged import Unchanged

GraphFor = Callable[[dict[str, Any], Unchanged], Shortcut | None]
_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Recorder:
    """One model's."""

    def __init__(self, forward: CompiledForward, graph_for: GraphFor) -> None:
        self._forward, self._graph_for = forward, graph_for
        self._scripts: WeakKeyDictionary[Snapshot, StepScript | str] = WeakKeyDictionary()

    def record(
        self, has_callbacks: bool, inputs: dict[str, Any], is_chain: bool,
        around: AbstractContextManager[object] | None = None,
    ) -> tuple[Any, "Replay | str"]:  # fmt: skip
        """As `serving.decoding.passes.Record`. The call runs within `around`."""
        model, cache = self._forward.module, inputs[CACHE]
        recording = Recording(own_cache(cache), is_chain)
        token = _recording.set(recording)
        try:
            with around or nullcontext():
                outputs = model(**inputs)
        finally:
            _recording.reset(token)
        try:
            return outputs, Replay(model.config, recording, inputs, outputs, has_callbacks)
        except NoReplay as reason:
            return outputs, str(reason)

    def run_step(self, run: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """Each step on pages comes through here, with the keywords that its graph gets."""
        recording = _recording.get()
        if recording is None or own_cache(kwargs[CACHE]) is not recording.cache:
            return run((), kwargs)
        try:
            recording.found = self._find(recording.cache.step, kwargs)
        except NoReplay as reason:
            if recording.is_chain:
                raise NoChain("no graph fits a chain") from reason
            recording.found = str(reason)
        token = recorded_calls.set(recording.calls)
        try:
            return run((), kwargs)
        finally:
            recorded_calls.reset(token)

    def _find(self, step: Any, kwargs: dict[str, Any]) -> Found:
        surroundings = self._surroundings()
        shortcut = self._graph_for(kwargs, surroundings)
        if shortcut is None or (snapshot := shortcut.snapshot) is None:
            raise NoReplay("the call is not one graph, or the model keeps changing")
        frame = self._forward.as_written, (), kwargs
        if (script := self._scripts.get(snapshot)) is None:
            growing = growing_names(self._forward.module.config)
            try:
                script = StepScript(snapshot, shortcut.script(), growing, frame)
            except Inexpressible as reason:
                script = str(reason)
            self._scripts[snapshot] = script
        if isinstance(script, str):
            raise NoReplay(script)
        for table in script.assumed:
            surroundings.note_dict(table)
        # Another thread may have changed something before it was noted.
        own = script.own_inputs(frame)
        if own is None or self._graph_for(kwargs, Unchanged()) is not shortcut:
            raise NoReplay("the model keeps changing")
        if not script.changes_only(step, frame):
            raise NoReplay("the model changes an object as it runs")
        return Found(shortcut, script, frame, step, surroundings, own)

    def _surroundings(self) -> Unchanged:
        model, noted = self._forward.module, Unchanged()
        state = vars(model)
        noted.note_type(model)
        noted.note_keys(state)
        noted.note_entries(state, ("forward", *HOOKS))
        hooks = [*global_hooks(), *(state[name] for name in HOOKS)]
        for table in hooks:
            noted.note_keys(table)
        is_direct = (
            state.get("forward") is self._forward and type(model).__call__ is nn.Module.__call__
        )
        if any(hooks) or not is_direct or is_torch_compiled(model):
            raise NoReplay("a hook or a wrapper runs around the model")
        return noted
