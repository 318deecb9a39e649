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
from ...program.provider import REFERENCE, Bound, Loaded, allocate, laid_out
from ...program.steps.step import Step
from ...program.values import Value, View
from ...torch_internals.tensors import address
from .scheduling import schedule

Timing = tuple[Step, Sequence[int], float]
"""A step, the symbols of its call, and its seconds."""

timings: ContextVar[list[Timing] | None] = ContextVar("timings", default=None)
"""While this is a list, each step that runs is added to it."""

_CPU = torch.device("cpu")


class NativeProvider:
    def __init__(self, target: Any) -> None:
        self._target = target

    def load(self, program: Program) -> Loaded:
        native, steps = schedule(program)
        return functools.partial(_bind, program, self._target.load(native).run, steps)


def _is_contiguous(value: Value) -> bool:
    return View(0, value.dtype, value.shape, value.strides).is_dense_from(0)


def _bind(
    program: Program, execute: Callable[..., Any], steps: list[Step], constants: Sequence[Tensor]
) -> Bound:
    resolved = array.array("Q", map(address, constants)).tobytes()
    results, sources = program.having("output"), program.having("input")
    unusual = [(i, value) for i, value in enumerate(sources) if not _is_contiguous(value)]
    usual = [i for i, value in enumerate(sources) if _is_contiguous(value)]

    def run(
        symbols: Sequence[int], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> list[Tensor]:
        tensors = list(inputs)
        for i in usual:
            tensors[i] = tensors[i].contiguous()
        for i, value in unusual:
            tensors[i] = laid_out(tensors[i], value, symbols)
        outputs = [allocate(value, symbols, _CPU) for value in results]
        log = timings.get()
        seconds = execute(
            symbols, [*map(address, (*outputs, *tensors, *weights))], resolved,
            torch.get_num_threads(), threading.get_ident() == threading.main_thread().ident,
            log is not None,
        )  # fmt: skip
        if seconds is None:
            return REFERENCE.load(program)(constants)(symbols, inputs, weights)
        if log is not None:
            log += [(step, symbols, time) for step, time in zip(steps, seconds, strict=True)]
        return outputs

    return run
