"""A function compiled for any shape, with each graph compiled once however many threads call."""

import builtins
import threading
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from ..torch_internals.dynamo import (
    Outcome,
    compile_with_gate,
    is_whole,
    may_call_directly,
    never_start_at,
    stance,
)
from .shortcuts import Shortcut, Shortcuts

GRAPH_LIMIT = 128
"""Well above what batch sizes of 1, modes, thread counts and adapters multiply up to."""


class Owner(Protocol):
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

    def on_float_call(self, reason: str) -> None:
        """The function is about to run as written."""

    def on_graph_break(self) -> None:
        """Some of the function is about to run as Python, between graphs."""

    def on_graph_limit(self) -> None:
        """Calls that no graph fits run as written from now on."""


class _Retry(Exception):
    """Another thread compiled while this one waited, and its graph may serve this call too."""


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Guards this frame on the shapes, so that a new kind of shape misses here, before any work is
    # done, even if a graph break moves the real graphs into later frames.
    for value in (*args, *kwargs.values()):
        isinstance(value, Tensor)
    return function(*args, **kwargs)


class Traced:
    """Calls a function through Dynamo. Only a call that compiles takes a lock."""

    def __init__(self, owner: Owner, backend: Any, label: str, dynamic: bool) -> None:
        self._owner = owner
        self._function = owner.as_written
        # All models share its code, and so would share its limit of graphs.
        never_start_at(self._function, nor_below=False)
        # Dynamo keeps graphs on the code object, and this one lives and dies with the model.
        self._code = _entry.__code__.replace(co_name=label)
        self._scope: dict[str, Any] = {
            "__name__": __name__,
            "__builtins__": builtins,
            "Tensor": Tensor,
        }
        self._thread = thread = threading.local()

        # Dynamo keeps this for good, so it must not refer to the model.
        def compile_graph(module: Any, inputs: Any) -> Any:
            thread.is_whole = is_whole(module)
            return backend(module, inputs)

        vars(compile_graph)["reset"] = backend.reset
        entry = types.FunctionType(self._code, self._scope)
        self._compiled = compile_with_gate(entry, compile_graph, self._gate, GRAPH_LIMIT, dynamic)
        self._shortcuts = Shortcuts()
        self._has_breaks = False
        self._lock = threading.Lock()
        self._compiling: int | None = None
        self._cold_calls = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = {"function": self._function, "args": args, "kwargs": kwargs}
        if may_call_directly() and (shortcut := self._shortcuts.find(arguments)):
            return shortcut.run(self._function, args, kwargs)
        if not self._owner.may_trace():
            return self._owner.untraced(args, kwargs)
        # Without graph breaks, every graph has a shortcut.
        if stance() == "force_eager" or (stance() == "eager_on_recompile" and not self._has_breaks):
            self._owner.on_float_call(f"torch's stance was {stance()}")
        while True:
            if self._compiling not in (None, threading.get_ident()):
                with self._lock:
                    pass
            self._thread.cold_calls = self._cold_calls
            try:
                return self._compiled(self._function, args, kwargs)
            except _Retry:
                continue
            finally:
                # Held to the end of the call, which covers the frames after a graph break.
                if self._compiling == threading.get_ident():
                    self._cold_calls += 1
                    self._compiling = None
                    self._lock.release()

    def _gate(self, frame: Any, compile_frame: Callable[[], Outcome]) -> None:
        with self._owner.steering():
            self._compile_frame(frame, compile_frame)

    def _compile_frame(self, frame: Any, compile_frame: Callable[[], Outcome]) -> None:
        if frame.f_code is self._code:
            is_over_limit = self._compile_entry(dict(frame.f_locals), compile_frame).is_over_limit
        elif not self._owner.may_trace_after_break():
            return
        else:
            # A part's `forward` that Dynamo gives up on goes on to the part's own graphs.
            is_part = frame.f_globals.get("__package__") == __package__
            is_over_limit = compile_frame().is_over_limit and not is_part
        if is_over_limit:
            self._owner.on_graph_limit()

    def _compile_entry(
        self, arguments: dict[str, Any], compile_frame: Callable[[], Outcome]
    ) -> Outcome:
        if self._compiling != threading.get_ident():
            self._lock.acquire()
            if self._thread.cold_calls != self._cold_calls:
                self._lock.release()
                raise _Retry
            self._compiling = threading.get_ident()
        self._thread.is_whole = False
        outcome = compile_frame()
        if outcome.code is not None and self._thread.is_whole:
            self._shortcuts.add(Shortcut(outcome, self._scope), arguments)
        elif not outcome.is_over_limit:
            self._has_breaks = True
            self._owner.on_graph_break()
        return outcome
