"""A function compiled for any shape, with each graph compiled once however many threads call."""

import builtins
import contextlib
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from ..torch_internals.dynamo import Shortcut, compile_with_gate, fitting_graph, is_whole, shortcut

GRAPH_LIMIT = 128
"""Well above what batch sizes of 1, modes, thread counts and adapters multiply up to."""


_loop: ContextVar[dict["Traced", tuple[object, Shortcut | None]] | None] = ContextVar(
    "loop", default=None
)
"""Within `unchanged_model`: each function's last graph, and the shortcut to it."""


@contextlib.contextmanager
def unchanged_model(is_sure: bool) -> Iterator[None]:
    """A promise that only the traced calls themselves change the model, apart from weights' values.

    Checking every module on every call takes a third as long as decoding a small model's token.
    """
    token = _loop.set({} if is_sure else None)
    try:
        yield
    finally:
        _loop.reset(token)


class _Retry(Exception):
    """Another thread compiled while this one waited, and its graph may serve this call too."""


_first_image_size: tuple[int, ...] = ()
"""Each `Traced` has its own, among the globals of its copy of `_entry`."""


def _is_image(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dim() == 4
        and value.is_floating_point()
        and value.shape[1] == 3
    )


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Guards this frame on the shapes, so that a new kind of shape misses here, before any work is
    # done, even if a graph break moves the real graphs into later frames.
    for value in (*args, *kwargs.values()):
        # Comparing fixes the size. Most models see only one, and tracing the windows of an image
        # of any size can take minutes.
        if _is_image(value) and tuple(value.shape[2:]) == _first_image_size:
            pass
    return function(*args, **kwargs)


class Traced:
    """Calls `function(*args, **kwargs)` through Dynamo. Only a call that compiles takes a lock."""

    def __init__(self, backend: Any, label: str, dynamic: bool) -> None:
        # Dynamo keeps graphs on the code object, and this one lives and dies with the model.
        self._code = _entry.__code__.replace(co_name=label)
        scope = {"__name__": __name__, "__builtins__": builtins, "_is_image": _is_image}
        self._entry = types.FunctionType(self._code, scope)
        self._is_whole = True

        def compile_graph(module: Any, inputs: Any) -> Any:
            self._is_whole &= is_whole(module)
            return backend(module, inputs)

        vars(compile_graph)["reset"] = backend.reset
        self._compiled = compile_with_gate(
            self._entry, compile_graph, self._gate, GRAPH_LIMIT, dynamic
        )
        self._lock = threading.Lock()
        self._compiling: int | None = None
        self._cold_calls = 0
        self._seen = threading.local()

    def __call__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (loop := _loop.get()) is not None and self._is_whole:
            arguments = {"function": function, "args": args, "kwargs": kwargs}
            last, known = loop.get(self, (None, None))
            if known is not None and known.fits(arguments):
                return known.run(**arguments)
            # A graph that fits twice in a row leaves the model as it expects to find it.
            graph = fitting_graph(self._code, arguments)
            repeats = graph is not None and graph is last
            loop[self] = graph, shortcut(graph, self._entry, "function") if repeats else None
        while True:
            if self._compiling not in (None, threading.get_ident()):
                with self._lock:
                    pass
            self._seen.cold_calls = self._cold_calls
            try:
                return self._compiled(function, args, kwargs)
            except _Retry:
                continue
            finally:
                # Held to the end of the call, which covers the frames after a graph break.
                if self._compiling == threading.get_ident():
                    self._cold_calls += 1
                    self._compiling = None
                    self._lock.release()

    def _gate(self, frame: Any, compile_frame: Callable[[], bool]) -> None:
        code = frame.f_code
        is_entry = code is self._code
        if is_entry and self._compiling != threading.get_ident():
            self._lock.acquire()
            if self._seen.cold_calls != self._cold_calls:
                self._lock.release()
                raise _Retry
            self._compiling = threading.get_ident()
            values = *frame.f_locals["args"], *frame.f_locals["kwargs"].values()
            for image in filter(_is_image, values):
                self._entry.__globals__.setdefault("_first_image_size", tuple(image.shape[2:]))
        if not compile_frame() and is_entry:
            warnings.warn(
                f"qcompile: {code.co_name} runs in float for calls like this one, because Dynamo "
                f"could not trace it or it has {GRAPH_LIMIT} graphs. "
                "TORCH_LOGS=recompiles,graph_breaks says why.",
                stacklevel=1,
            )
