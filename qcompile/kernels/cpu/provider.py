"""Runs a whole program in one native call."""

import array
import functools
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ...program.program import Program
from ...program.provider import REFERENCE, Bound, Loaded, allocator, laid_out
from ...program.sizes import terms_of
from ...program.steps.step import Step
from ...program.values import Value, View
from ...torch_internals.tensors import address
from .scheduling import schedule

Timing = tuple[Step, Sequence[int], float]
"""A step, the symbols of its call, and its seconds."""

timings: ContextVar[list[Timing] | None] = ContextVar("timings", default=None)
"""While this is a list, each step that runs is added to it."""

_CPU = torch.device("cpu")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_main = threading.current_thread() is threading.main_thread()


_thread = _Thread()


class NativeProvider:
    def __init__(self, target: Any) -> None:
        self._target = target

    def load(self, program: Program) -> Loaded:
        return _Executable(program, self._target).bind


class _Executable:
    """Its calls take no Python function call for each tensor, of which a cache has two a layer."""

    def __init__(self, program: Program, target: Any) -> None:
        native, self._steps = schedule(program)
        self._program, self._execute = program, target.load(native).run
        inputs = list(enumerate(program.having("input")))
        self._contiguous = [i for i, value in inputs if _is_contiguous(value)]
        self._strided = [(i, value) for i, value in inputs if not _is_contiguous(value)]
        kinds: dict[Value, int] = {}
        self._outputs = [kinds.setdefault(value, len(kinds)) for value in program.having("output")]
        # A paged cache's length changes with each token, but no output's shape depends on it.
        self._sizing = sorted({symbol for value in kinds for symbol in _symbols_of(value)})
        self._allocators = functools.lru_cache(32)(
            functools.partial(_allocators, list(kinds), self._sizing)
        )

    def bind(self, constants: Sequence[Tensor]) -> Bound:
        return functools.partial(
            self._run, constants, array.array("Q", map(address, constants)).tobytes()
        )

    def _run(
        self, constants: Sequence[Tensor], resolved: bytes,
        symbols: Sequence[int], inputs: Sequence[Tensor], weights: Sequence[Tensor],
    ) -> list[Tensor]:  # fmt: skip
        tensors, log = list(inputs), timings.get()
        contiguous = map(Tensor.contiguous, map(inputs.__getitem__, self._contiguous))
        for i, tensor in zip(self._contiguous, contiguous, strict=True):
            tensors[i] = tensor
        for i, value in self._strided:
            tensors[i] = laid_out(tensors[i], value, symbols)
        allocators = self._allocators(*map(symbols.__getitem__, self._sizing))
        outputs = [allocators[kind]() for kind in self._outputs]
        seconds = self._execute(
            symbols, [*map(address, (*outputs, *tensors, *weights))], resolved,
            torch.get_num_threads(), _thread.is_main, log is not None,
        )  # fmt: skip
        if seconds is None:
            return REFERENCE.load(self._program)(constants)(symbols, inputs, weights)
        if log is not None:
            log += [(step, symbols, time) for step, time in zip(self._steps, seconds, strict=True)]
        return outputs


def _is_contiguous(value: Value) -> bool:
    return View(0, value.dtype, value.shape, value.strides).is_dense_from(0)


def _symbols_of(value: Value) -> list[int]:
    sizes = *value.shape, *value.strides
    return [symbol for size in sizes for term in terms_of(size) for symbol in term[1:]]


def _allocators(
    values: Sequence[Value], places: Sequence[int], *sizes: int
) -> list[Callable[[], Tensor]]:
    """`sizes` are those of the symbols at `places`."""
    symbols = [0] * (max(places, default=0) + 1)
    for place, size in zip(places, sizes, strict=True):
        symbols[place] = size
    return [allocator(value, symbols, _CPU) for value in values]
