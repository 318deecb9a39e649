"""Chooses whether a call that no graph fits is worth a trace, or runs as Python instead.

A hook may do anything, and may be another one in each request. So the modules above it run as
Python, where torch calls it as usual, and their other *parts* run as graphs of their own. So does a
module that reads sizes from a tensor's values, as from a grid of patches.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ..config import Config
from ..torch_internals.modules import global_hooks
from ..torch_internals.steering import Opaque
from . import adapters, recurrences
from .allowance import Allowance, Call
from .parts import Caller, Part, Parts, is_in_parts, is_plain_layer, wraps_a_stack
from .stand_in import stand_in_of
from .survey import Survey


class Chooser:
    """For one module, and for as long as its graphs are kept."""

    def __init__(self, module: nn.Module, root: nn.Module, config: Config) -> None:
        self._module, self._config = module, config
        self._is_lone_layer = module is not root and (
            is_plain_layer(module) or adapters.is_adapted(module)
        )
        # XLA compiles for each shape anyway, and some of its operators reject open sizes.
        self.sizes_are_open = all(weight.device.type != "xla" for weight in root.parameters())
        self.allowance = Allowance()
        self._calls_in_parts: set[Hashable] = set()
        self._survey: Survey | None = None
        self._traced_hooks: set[int] = set()
        self.surveys_each_call = False
        """Until then the guards see a new hook or adapter, at no cost to a warm call."""

    def has_lost_a_traced_hook(self) -> bool:
        """A hook's id is never used again, and so neither is a graph that traced it."""
        return bool(self._traced_hooks) and not self._traced_hooks <= self.survey().hooks

    def needs_python(self) -> bool:
        """Whether to look for no graph. It also brings the adapters' twins up to date."""
        if self._is_lone_layer and self.sizes_are_open and not torch.is_grad_enabled():
            return True
        # No guard is on the hooks that run around every module.
        return (self.surveys_each_call or any(global_hooks())) and self._is_above_python()

    def may_trace(self, call: Call) -> bool:
        if self._is_above_python() or is_in_parts(self.subject(call)):
            return False
        if self._calls_in_parts and call.but_for_sizes in self._calls_in_parts:
            return False
        call.is_refused = self.sizes_are_open and not self.allowance.covers(call)
        if not call.is_refused:
            self._traced_hooks |= self.survey().hooks
        if not self.surveys_each_call:
            # It would keep a replaced layer alive.
            self._survey = None
        return not call.is_refused

    def may_trace_after_break(self, call: Call) -> bool:
        if self.sizes_are_open and not call.is_refused:
            call.is_refused = self.goes_in_parts(
                call, is_first_frame=False
            ) or not self.allowance.covers_frame_after_break(call)
        return not call.is_refused

    def goes_in_parts(self, call: Call, is_first_frame: bool) -> bool:
        """After a graph break: whether parts serve such calls better than Dynamo's later frames."""
        if torch.is_grad_enabled() or not self.sizes_are_open:
            return False
        if call.reads_sizes_from_values or (is_first_frame and wraps_a_stack(self._module)):
            self._calls_in_parts.add(call.but_for_sizes)
            return True
        return False

    def subject(self, call: Call) -> nn.Module:
        """The module whose `forward` a call runs."""
        return call.args[0] if isinstance(self._module, Caller) else self._module

    def _is_above_python(self) -> bool:
        survey = self.survey()
        if not (survey.above_python and self.sizes_are_open):
            return False
        if not torch.is_grad_enabled():
            return True
        devices = {weight.device.type for weight in self._module.parameters()}
        quantizes_training = any(self._config.for_device(x).quantize_training for x in devices)
        return bool(survey.hooked) and not quantizes_training

    def survey(self) -> Survey:
        if (survey := self._survey) is not None and survey.is_current:
            return survey
        # A part that is no longer called would keep its own survey, and what that has seen.
        for part in map(stand_in_of, self._module.modules()):
            if (inner := getattr(part, "chooser", None)) is not None:
                inner._survey = None
        self._survey = survey = Survey(self._module)
        self.surveys_each_call |= bool(survey.hooks or survey.has_adapters or survey.above_python)
        return survey

    def parts(self, call: Call, parts: Parts) -> list[Part]:
        """For a call that runs as Python."""
        self.surveys_each_call = True
        survey, subject = self.survey(), self.subject(call)
        if call.is_refused:
            return []
        if subject is not self._module:
            return parts.below(subject, survey)
        if survey.parts is None:
            survey.parts = parts.below(subject, survey)
        return survey.parts


class CallGuide:
    """What a trace under `qcompile.compile` does otherwise than Dynamo would."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def stand_in_for(self, module: nn.Module) -> tuple[str, ...]:
        return adapters.way_to_twin(module)

    def is_opaque(self, function: Any) -> bool:
        return recurrences.is_recurrence(function)

    def opaque(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Opaque | None:
        return recurrences.as_node(function, args, kwargs)

    def sizes_to_fix(self, question: Any) -> list[Any]:
        return self._call.sizes_to_fix(question)

    def on_sizes_from_values(self) -> None:
        self._call.reads_sizes_from_values = True
