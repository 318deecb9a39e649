"""Replays a decoding step as one CUDA graph, where launching each kernel would take far longer.

Inductor's own CUDA graphs overwrite their last results, need the thread that imported them, and
keep a graph for every address that a cache has ever had.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals.tensors import address

MOST_GRAPHS = 8
"""For each compiled graph. A generation needs one, for its batch and its cache."""

_repeating: ContextVar[bool] = ContextVar("repeating", default=False)


@contextlib.contextmanager
def repeating(is_on: bool = True) -> Iterator[None]:
    """Says that the calls inside will come again with the same sizes and the same cache."""
    token = _repeating.set(is_on)
    try:
        yield
    finally:
        _repeating.reset(token)


class CudaGraph:
    """Records the kernels that a function launches, without running them."""

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self._graph, self._done = torch.cuda.CUDAGraph(), torch.cuda.Event()
        self._device = device
        # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
        with torch.cuda.stream(_side_stream(device)), _capture_lock:
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.outputs = function()
            finally:
                self._graph.capture_end()

    @contextlib.contextmanager
    def turn(self) -> Iterator[Callable[[], None]]:
        """Gives what replays it. The last turn may still be running, on another stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._done)
        yield self._graph.replay
        self._done.record(stream)


_capture_lock = threading.Lock()


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


RECORDERS: dict[str, Any] = {"cuda": CudaGraph}


class Inputs(NamedTuple):
    """A graph's inputs by what a replay does with them, as positions."""

    in_place: list[int]
    """Weights, and whatever the graph writes to. A recording holds for their addresses only."""
    copied: list[int]
    numbers: list[int]
    sized: list[int]
    """The tensors among all these whose sizes or strides vary between calls."""


class _Recording(NamedTuple):
    graph: CudaGraph
    buffers: list[Tensor]
    """Where the copied inputs go."""


class Replayer:
    """Records a call once it has come twice in a row. It keeps no weight or cache alive."""

    def __init__(self, run: Callable[..., Any], inputs: Inputs, device: torch.device) -> None:
        self._run, self._inputs, self._device = run, inputs, device
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._lock, self._thread = threading.Lock(), threading.local()

    def __call__(self, *inputs: Any) -> Any:
        if not _repeating.get():
            return self._run(*inputs)
        key = self._key(inputs)
        # This thread has then compiled the kernels and made its handles, which no capture may do.
        is_warm, self._thread.key = key == getattr(self._thread, "key", None), key
        with self._lock:
            if is_warm and key not in self._recordings:
                self._record(key, inputs)
            if key in self._recordings:
                self._recordings.move_to_end(key)
                return self._replay(self._recordings[key], inputs)
        # With the layouts that a recording will have, so that it finds them compiled.
        return self._run(*self._with_buffers(inputs))

    def _key(self, inputs: Sequence[Any]) -> Hashable:
        in_place, _, numbers, sized = (map(inputs.__getitem__, group) for group in self._inputs)
        mode = torch.is_inference_mode_enabled()
        return mode, *map(address, in_place), *((x.shape, x.stride()) for x in sized), *numbers

    def _with_buffers(self, inputs: Sequence[Any]) -> list[Any]:
        own = list(inputs)
        for position in self._inputs.copied:
            own[position] = own[position].clone()
        return own

    def _record(self, key: Hashable, inputs: Sequence[Any]) -> None:
        if len(self._recordings) == MOST_GRAPHS:
            self._recordings.popitem(last=False)
        own = self._with_buffers(inputs)
        graph = RECORDERS[self._device.type](lambda: self._run(*own), self._device)
        self._recordings[key] = _Recording(graph, [own[i] for i in self._inputs.copied])

    def _replay(self, recording: _Recording, inputs: Sequence[Any]) -> Any:
        with recording.graph.turn() as replay:
            for buffer, position in zip(recording.buffers, self._inputs.copied, strict=True):
                buffer.copy_(inputs[position])
            replay()
            return [x.clone() if isinstance(x, Tensor) else x for x in recording.graph.outputs]
