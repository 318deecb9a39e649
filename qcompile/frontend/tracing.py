"""A function compiled for any shape, with each graph compiled once however many threads call."""

import builtins
import contextlib
import functools
import logging
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from ..backend import ModelBackend
from ..compiler.stored_plans import StalePlan
from ..facts.checking import Check, Fact, hold, known_from
from ..facts.expressions import Inexpressible
from ..frames import with_room_for_frames
from ..gil import letting_others_run
from ..torch_internals.dynamo import (
    CompileFrame,
    Outcome,
    can_trace_less,
    compile_with_gate,
    direct_call,
    forget_graphs,
    is_dropped,
    is_whole,
    may_call_directly,
    never_start_at,
    stance,
    traced_code,
    traced_output,
    tracing_error,
)
from ..torch_internals.tracing.bytecode import read_script
from ..torch_internals.tracing.guards import Questions, modes
from ..weights.binding import Binder
from .shortcuts import Shortcut, Shortcuts
from .stored import StoredCalls

_log = logging.getLogger("qcompile")

GRAPH_LIMIT = 128
"""Well above what batch sizes of 1, modes, thread counts and adapters multiply up to."""


class Owner(Protocol):
    module: nn.Module

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function to trace."""

    def may_trace(self) -> bool:
        """No whole graph fits the call. If this is false, it goes to `untraced`."""

    def may_trace_after_break(self) -> bool:
        """No graph fits a frame after a graph break. If this is false, that runs as Python."""

    def steering(self) -> AbstractContextManager[object]:
        """Surrounds the trace of each frame."""

    def untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the function as Python, but for its linear layers."""

    def in_float(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the function as written."""

    def on_graph_break(self) -> None:
        """Some of the function is about to run as Python, between graphs."""

    def on_graph_limit(self) -> None:
        """Calls that no graph fits run as written from now on."""


class _Retry(Exception):
    """Another thread compiled while this one waited, and its graph may serve this call too."""


_PARAMETERS = "function", "args", "kwargs"


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Guards this frame on the shapes, so that a new kind of shape misses here, before any work is
    # done, even if a graph break moves the real graphs into later frames.
    for value in (*args, *kwargs.values()):
        isinstance(value, Tensor)
    return function(*args, **kwargs)


class Traced:
    """Calls a function through Dynamo. Only a call that compiles takes a lock."""

    def __init__(self, owner: Owner, backend: ModelBackend, label: str, dynamic: bool) -> None:
        self._owner = owner
        self._function = owner.as_written
        # All models share its code, and so would share its limit of graphs.
        never_start_at(self._function, nor_below=False)
        # Dynamo keeps graphs on the code object, and this one lives and dies with the model.
        self._code = _entry.__code__.replace(co_name=label)
        weakref.finalize(self, forget_graphs, self._code).atexit = False
        self._scope: dict[str, Any] = {
            "__name__": __name__,
            "__builtins__": builtins,
            "Tensor": Tensor,
        }
        self._thread = threading.local()
        self._backend, self._dynamic = backend, dynamic
        folder = backend.config.for_device("cpu").cache_dir if can_trace_less() else None
        self._stored = folder and StoredCalls(owner.module, backend, folder)
        self._loading = threading.Lock()
        self._traces_less = dynamic and can_trace_less()
        self._shortcuts = Shortcuts()
        self._has_breaks = False
        self._lock = threading.Lock()
        self._compiling: int | None = None
        self._cold_calls = 0
        self._cold_call = contextlib.ExitStack()
        """Lasts through the planning and packing that follow a trace."""
        self._save: Callable[[], None] | None = None
        """Stores the graph that the call under way has traced, once that has run."""
        self._warming: Any = None
        """The guards of the first frame of a call whose later frames are still being compiled."""

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        """Made late, since a call that is stored needs none of the modules that this imports."""
        thread, backend = self._thread, self._backend

        # Dynamo keeps this for good, so it must not refer to the model.
        def compile_graph(module: Any, inputs: Any) -> Any:
            graph = backend(module, inputs)
            if thread.is_entry:
                thread.output = traced_output() if is_whole(module) else None
                thread.graph, thread.code = graph, traced_code()
            return graph

        vars(compile_graph)["reset"] = backend.reset
        entry = types.FunctionType(self._code, self._scope)
        on_guards = functools.partial(_note_guards, thread)
        return compile_with_gate(
            entry, compile_graph, self._gate, on_guards, GRAPH_LIMIT, self._dynamic
        )

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shortcut | None:
        return self._shortcuts.find(self._function, args, kwargs) if may_call_directly() else None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shortcut = self.find(args, kwargs)
        if shortcut is None and not self._owner.may_trace():
            return self._owner.untraced(args, kwargs)
        if (shortcut := shortcut or self._load(args, kwargs)) is None:
            return self._through_dynamo(args, kwargs)
        try:
            return shortcut.run(self._function, args, kwargs)
        except StalePlan:
            pass
        # It has dropped itself, before any work was done.
        return self(args, kwargs)

    def _load(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shortcut | None:
        if not self._stored or self._has_breaks or not may_call_directly():
            return None
        with self._loading, letting_others_run():
            # Another thread may have loaded it meanwhile.
            if (shortcut := self.find(args, kwargs)) is None:
                shortcut = self._stored.load((self._function, args, kwargs))
                if shortcut is not None:
                    self._shortcuts.add(shortcut, self._function)
        return shortcut

    def _through_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Without graph breaks, every graph has a shortcut.
        if stance() == "force_eager" or (stance() == "eager_on_recompile" and not self._has_breaks):
            return self._owner.in_float(f"torch's stance was {stance()}", args, kwargs)
        while True:
            self._wait_for_like_call(args, kwargs)
            self._thread.cold_calls = self._cold_calls
            try:
                result = self._compiled(self._function, args, kwargs)
                if self._compiling == threading.get_ident() and self._save is not None:
                    self._save()
                return result
            except _Retry:
                if self.find(args, kwargs):
                    return self(args, kwargs)
            finally:
                # Held to the end of the call, which covers the frames after a graph break.
                if self._compiling == threading.get_ident():
                    self._cold_calls += 1
                    self._compiling = self._warming = self._save = None
                    self._cold_call.close()
                    self._lock.release()

    def _wait_for_like_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Otherwise both would compile the frames after a graph break."""
        guards = None if self._compiling == threading.get_ident() else self._warming
        if guards is not None and _passes(guards, self._function, args, kwargs):
            with self._lock:
                pass

    def _gate(self, frame: Any, compile_frame: CompileFrame) -> None:
        with self._owner.steering(), letting_others_run():
            with_room_for_frames(lambda: self._compile_frame(frame, compile_frame))

    def _compile_frame(self, frame: Any, compile_frame: CompileFrame) -> None:
        self._thread.is_entry = frame.f_code is self._code
        if self._thread.is_entry:
            call = tuple(frame.f_locals[name] for name in _PARAMETERS)
            is_over_limit = self._compile_entry(call, compile_frame).is_over_limit
        elif not self._owner.may_trace_after_break():
            return
        else:
            # A part's `forward` that Dynamo gives up on goes on to the part's own graphs.
            is_part = frame.f_globals.get("__package__") == __package__
            is_over_limit = compile_frame().is_over_limit and not is_part
        if is_over_limit:
            self._owner.on_graph_limit()

    def _compile_entry(self, call: tuple[Any, ...], compile_frame: CompileFrame) -> Outcome:
        if self._compiling != threading.get_ident():
            self._lock.acquire()
            if self._thread.cold_calls != self._cold_calls:
                self._lock.release()
                raise _Retry
            self._compiling = threading.get_ident()
            self._cold_call.enter_context(letting_others_run())
        self._thread.output = None
        try:
            outcome = self._trace_less(call, compile_frame) or compile_frame()
            if outcome.code is not None and self._thread.output is not None:
                self._shortcuts.add(shortcut := self._shortcut(outcome, call), self._function)
                if self._stored and isinstance(graph := self._thread.graph, Binder):
                    code = self._thread.code
                    self._save = functools.partial(self._stored.save, shortcut, graph, code, call)
            elif not outcome.is_over_limit:
                self._has_breaks, self._warming = True, outcome.guards
                self._owner.on_graph_break()
        finally:
            self._thread.output = self._thread.guards = self._thread.graph = None
        return outcome

    def _trace_less(self, call: tuple[Any, ...], compile_frame: CompileFrame) -> Outcome | None:
        """None unless that gives a whole graph. A plain trace then shows whose fault it was."""
        if not self._traces_less or self._has_breaks or modes() is None:
            return None
        from ..torch_internals.tracing.blocks import repeated_blocks
        from ..torch_internals.tracing.thrift import tracing_less

        repeated = repeated_blocks(self._owner.module)
        try:
            outcome = compile_frame(tracing_less(self._scope, known_from(*call), repeated))
        except tracing_error() as error:
            _log.debug("tracing every block, and fixing sizes of 1, because of %s", error)
            self._thread.output = None
            return None
        return outcome if self._thread.output is not None or outcome.is_over_limit else None

    def _shortcut(self, outcome: Outcome, call: tuple[Any, ...]) -> Shortcut:
        assert outcome.code is not None
        facts = self._facts(call, outcome.code)
        return Shortcut(
            run=direct_call(outcome.code, self._scope),
            facts=facts,
            check=functools.partial(_passes, outcome.guards) if facts is None else Check(facts),
            is_dropped=functools.partial(is_dropped, outcome.guards),
            script=functools.partial(read_script, outcome.code, self._scope),
        )

    def _facts(self, call: tuple[Any, ...], code: types.CodeType) -> list[Fact] | None:
        questions = Questions(self._scope, known_from(*call))
        try:
            facts = questions.all_facts(self._thread.guards, self._thread.output, code)
        except Inexpressible as reason:
            _log.debug("Dynamo's own guards decide, because %s", reason)
            return None
        # A read may give a new object each time, and another thread may have made a change.
        return facts if modes() is not None and hold(facts, known_from(*call)) else None


def _note_guards(thread: threading.local, guards: Any) -> None:
    thread.guards = list(guards) if thread.is_entry else None


def _passes(guards: Any, *call: Any) -> bool:
    return bool(guards.check(dict(zip(_PARAMETERS, call, strict=True))))
