"""Cuts a program into phases, within which each thread can take its own sequences."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...program.program import Program
from ...program.prologue import split_prologue
from ...program.records import results, views
from ...program.sizes import Size, divide
from ...program.steps.attention import Attention
from ...program.steps.convolution import Convolution, FloatConvolution
from ...program.steps.linear import Linear
from ...program.steps.step import Step
from ...program.values import Value, View


class Phase(NamedTuple):
    steps: list[Step]
    is_separable: bool
    """Whether each sequence's rows come from that sequence's alone, all through the steps."""

    @property
    def tokens(self) -> Size:
        """Zero if there is no gain in separating them."""
        rows = (step.input.shape[0] for step in self.steps if isinstance(step, Linear))
        # Images shrink from layer to layer, and a block must repay reading the largest weight.
        if (layers := _convolutions(self.steps)) and self.is_separable and self.wanted is None:
            return max(layers, key=_weight_size).branch.output.shape[0]
        return next(rows, 0) if self.is_separable else 0

    @property
    def wanted(self) -> View | None:
        """Which of the tokens take time, if that is known before the phase starts."""
        marks = next((step.wanted for step in self.steps if isinstance(step, Linear)), None)
        if marks is None or not self.is_separable:
            return None
        written = {view.value for view in results(tuple(self.steps))}
        return None if marks.value in written else marks


def _convolutions(steps: Sequence[Step]) -> list[Convolution | FloatConvolution]:
    return [step for step in steps if isinstance(step, Convolution | FloatConvolution)]


def _weight_size(step: Convolution | FloatConvolution) -> int:
    return math.prod(n for n in step.branch.product.weight.shape if isinstance(n, int))


def count_sequences(steps: Sequence[Step]) -> Size:
    """Without attention or convolutions, each token is a sequence."""
    sizes = [step.output.shape[0] for step in steps if isinstance(step, Attention)]
    sizes += [step.input.shape[0] for step in _convolutions(steps)]
    sizes += [step.input.shape[0] for step in steps if isinstance(step, Linear)]
    return next(iter(sizes), 1)


def advance(view: View, sequences: Size) -> Size | None:
    """How far apart the rows of two sequences start, if the rows divide among them."""
    rows = divide(view.shape[0], sequences)
    return None if rows is None else rows * view.strides[0]


def _stays_in_its_part(view: View, value: Value, sequences: Size) -> bool:
    """The last sequence's rows end within the value, so each sequence's end within its share."""
    step = advance(view, sequences)
    return step is not None and step * sequences == value.extent


def split(program: Program, sequences: Size) -> list[Phase]:
    prologue, rest = split_prologue(program.steps)
    phases, written = [Phase(prologue, False)], set[int]()
    for step in rest:
        found = list(views(step))
        apart = [
            use != "table" and _stays_in_its_part(view, program.values[view.value], sequences)
            for view, use in found
        ]
        is_separable = step.by_rows and all(
            is_apart if use == "result" else use == "table" or advance(view, sequences) is not None
            for (view, use), is_apart in zip(found, apart, strict=True)
        )
        mixes = any(v.value in written and not ok for (v, _), ok in zip(found, apart, strict=True))
        if is_separable != phases[-1].is_separable or (is_separable and mixes):
            phases.append(Phase([], is_separable))
            written = set()
        phases[-1].steps.append(step)
        written.update(view.value for view, use in found if use == "result")
    return _joined(phases)


def _joined(phases: list[Phase]) -> list[Phase]:
    """Those that gain nothing from being separable become one with their like."""
    joined: list[Phase] = []
    for phase in phases:
        if phase.tokens == 0 and joined and not joined[-1].is_separable:
            joined[-1].steps.extend(phase.steps)
        else:
            joined.append(Phase(phase.steps, phase.tokens != 0))
    return joined
