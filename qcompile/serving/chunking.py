"""Runs a long prompt in chunks, where that is shown to give what the whole prompt would.

It does if no token's result depends on a later token or on the total length. That is shown by
trying it on a few tokens, which is possible only in a model that runs none of its user's code.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..config import Config
from ..kernels.roofline import token_budget
from ..torch_internals.dynamo import forward_hooks
from .origins import why_no_trial
from .transformers_internals import CACHE

_TRIAL_CHUNK = 4


def step_budget(config: Config, device: torch.device) -> int:
    return config.max_num_batched_tokens or token_budget(device)


def is_plain_prompt(kwargs: dict[str, Any], past: int) -> bool:
    """Whether a call has only token ids, a mask and positions, and wants only the last logits."""
    given = {name: x for name, x in kwargs.items() if x is not None and x is not False}
    ids, kept = given.pop("input_ids", None), given.pop("logits_to_keep", None)
    if ids is None or ids.dim() != 2 or not isinstance(kept, int) or kept != 1:
        return False
    for name, width in (("attention_mask", past + ids.shape[1]), ("position_ids", ids.shape[1])):
        x = given.pop(name, None)
        if x is not None and not (isinstance(x, Tensor) and x.shape[1:] == (width,)):
            return False
    return set(given) <= {CACHE, "use_cache", "return_dict"}


def chunks(kwargs: dict[str, Any], past: int, size: int) -> Iterator[dict[str, Any]]:
    """The calls that make up one for which `is_plain_prompt` holds."""
    for start in range(0, kwargs["input_ids"].shape[1], size):
        end = start + size
        spans = {
            "input_ids": slice(start, end),
            "position_ids": slice(start, end),
            "attention_mask": slice(past + end),
        }
        yield kwargs | {
            name: kwargs[name][:, span].clone(memory_format=torch.contiguous_format)
            for name, span in spans.items()
            if kwargs.get(name) is not None
        }


class Trials:
    """Decides whether one model may run in chunks, and remembers the last trial that it passed."""

    def __init__(self) -> None:
        self._passed: tuple[object, int] = None, 0

    def refusal(self, model: Any, as_written: Callable[..., Any], last_position: int) -> str | None:
        """Why a prompt that reaches `last_position` must run whole, if it must."""
        if forward_hooks(model):
            return "a hook would see the chunks"
        if reason := why_no_trial(model):
            return reason
        settings, (passed, reach) = _settings(model), self._passed
        if settings != passed or last_position > reach:
            if reason := _trial(model, as_written, last_position):
                return reason
            self._passed = settings, last_position
        return None


def _settings(model: Any) -> object:
    """What could change the outcome of a trial."""
    return model.config.to_dict(), [
        (type(module), [x for x in vars(module).values() if isinstance(x, int | float | str)])
        for module in model.modules()
    ]


@torch.no_grad()
def _trial(model: Any, as_written: Callable[..., Any], last_position: int) -> str | None:
    """Runs two chunks, from the two ends of the prompt's positions, apart and then together."""
    first = torch.arange(_TRIAL_CHUNK, device=model.device)
    ids = torch.cat([first, first + _TRIAL_CHUNK])[None] + 1
    positions = torch.cat([first, (last_position - first.flip(0)).clamp_min(0)])[None]

    def run(size: int) -> list[Any]:
        inputs = {CACHE: DynamicCache(config=model.config), "use_cache": True, "return_dict": True}
        parts = chunks(inputs | {"input_ids": ids, "position_ids": positions}, 0, size)
        return [as_written(**part) for part in parts]

    (whole,), parts = run(2 * _TRIAL_CHUNK), run(_TRIAL_CHUNK)
    if set(whole.keys()) != {"logits", CACHE}:
        return "the model returns more than logits"
    expected, result = whole.logits.float(), torch.cat([x.logits for x in parts], 1).float()
    # Two orders of summing the same products agree in well over half of their digits.
    tolerance = torch.finfo(model.dtype).eps ** 0.5 / 2 * expected.norm()
    if result.shape != expected.shape or not (result - expected).norm() <= tolerance:
        return "a token's logits depend on what follows it"
    return None
