"""The steps that can run before any layer."""

from collections.abc import Sequence

from .records import views
from .steps.attention import Append, Attention
from .steps.convolution import Convolution, FloatConvolution
from .steps.linear import Experts, Linear
from .steps.step import Step


def split_prologue(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """Puts first what needs no layer's result, such as a table that all sequences share."""
    early: list[Step] = []
    late: list[Step] = []
    touched = set[int]()
    has_appended = False
    for step in steps:
        found = list(views(step))
        has_appended |= isinstance(step, Append)
        is_layer = isinstance(step, Linear | Experts | Attention | Convolution | FloatConvolution)
        if is_layer or has_appended or any(view.value in touched for view, _ in found):
            late.append(step)
            touched.update(view.value for view, use in found if use == "result")
        else:
            early.append(step)
    return early, late
