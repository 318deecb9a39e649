"""Where a call's time goes, by kind of step, beside what this machine allows."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..formats import packing
from ..formats.format import Layout
from ..formats.int8 import INT8
from ..kernels.cpu.provider import Timing, timings
from ..kernels.roofline import Roofs
from ..messages import table
from ..program.records import views
from ..program.sizes import evaluate, product
from ..program.steps.attention import Append, Attention, Pages
from ..program.steps.convolution import Convolution
from ..program.steps.indexing import Gather
from ..program.steps.linear import Experts, Linear
from ..program.steps.lookup import Lookup
from ..program.steps.step import Step

OUTSIDE = "Python and torch"


class Row(NamedTuple):
    kind: str
    steps: int
    ms: float
    roofline_ms: float | None
    """The least time that the steps' operations and bytes allow."""


def _best_rate(amount: float, call: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return amount / min(seconds() for _ in range(10))


def measure_roofs() -> Roofs:
    """The rates of products that fit the cache, and of reading more memory than does."""
    tokens, outputs, inputs = 96 * torch.get_num_threads(), 256, 2048
    x, weight = torch.randn(tokens, inputs), torch.randn(outputs, inputs)
    packed = torch.zeros(
        packing.packed_shape(Layout(INT8, 8 * outputs, inputs)), dtype=packing.DTYPE
    )
    settings = None, str(INT8), 8 * outputs, inputs, "dynamic"
    memory, operations = torch.ones(2**26), 2 * tokens * outputs * inputs
    return Roofs(
        _best_rate(operations, lambda: x @ weight.T),
        _best_rate(
            8 * operations, lambda: torch.ops.qcompile.quantized_linear(x, packed, *settings)
        ),
        _best_rate(memory.nbytes, memory.sum),
    )


def _bytes(step: Step, symbols: Sequence[int]) -> float:
    """A step reads only part of an embedding table, a cache or a stack of experts."""
    total = 0.0
    for view, use in views(step):
        stored = (
            size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0
        )
        count: float = evaluate(product(stored), symbols)
        if use == "table" and isinstance(step, Gather | Lookup | Append):
            count = 0
        elif isinstance(step, Experts) and view is step.weights:
            count *= min(
                evaluate(step.input.shape[0], symbols) / evaluate(view.shape[0], symbols), 1
            )
        elif isinstance(step, Attention) and isinstance(step.keys, Pages) and view.rank > 4:
            tokens = step.output.shape[0] * step.key_length
            count = evaluate(2 * tokens * view.shape[3] * product(view.shape[5:]), symbols)
        total += count * view.dtype.itemsize
    return total


def _least_seconds(step: Step, symbols: Sequence[int], roofs: Roofs) -> float:
    rate = roofs.int8 if isinstance(step, Linear | Experts | Convolution) else roofs.bfloat16
    return max(
        2 * evaluate(step.multiplications(), symbols) / rate,
        _bytes(step, symbols) / roofs.bandwidth,
    )


def _time_steps(call: Callable[[], object]) -> tuple[float, list[Timing]]:
    log: list[Timing] = []
    token, start = timings.set(log), time.perf_counter()
    try:
        call()
    finally:
        timings.reset(token)
    return time.perf_counter() - start, log


def profile(call: Callable[[], object], rounds: int = 9) -> list[Row]:
    """Of the median call, slowest kind first. The model must be warm."""
    calls, roofs = [_time_steps(call) for _ in range(rounds)], measure_roofs()
    median = statistics.median_low(total for total, _ in calls)
    log = next(log for total, log in calls if total == median)
    kinds: dict[tuple[str, bool], list[Timing]] = defaultdict(list)
    for timing in log:
        kinds[type(timing[0]).__name__, timing[0].skips_rows].append(timing)
    rows = []
    for (kind, skips_rows), steps in kinds.items():
        ms = 1e3 * sum(seconds for *_, seconds in steps)
        if skips_rows:
            rows.append(Row(f"{kind}, some rows", len(steps), ms, None))
        else:
            least = sum(_least_seconds(step, symbols, roofs) for step, symbols, _ in steps)
            rows.append(Row(kind, len(steps), ms, 1e3 * least))
    rows.append(Row(OUTSIDE, 0, 1e3 * median - sum(row.ms for row in rows), None))
    return sorted(rows, key=lambda row: -row.ms)


def format_profile(rows: Sequence[Row]) -> list[str]:
    total = sum(row.ms for row in rows)

    def cells(kind: str, steps: int, ms: float, least: float | None) -> list[str]:
        bound = ["", ""] if least is None else [f"{least:.3f}", f"{least / ms:.0%}"]
        return [kind, str(steps or ""), f"{ms:.3f}", f"{ms / total:.0%}", *bound]

    header = ["kind of step", "steps", "ms", "share", "roofline ms", "of roofline"]
    return table([header, *(cells(*row) for row in rows)])
