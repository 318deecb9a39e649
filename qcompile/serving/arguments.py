"""Gives each step the same arguments in the same layout, whatever search made it.

A graph depends on which keywords it gets, so each difference would otherwise cost a trace.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from .step import Step

_LONGEST_MASKED_PROMPT = 8192
"""A mask grows with the square of this. Beyond it, a graph that needs none is worth its trace."""


def normalized(model: Any, step: Step, kwargs: dict[str, Any]) -> dict[str, Any]:
    kwargs, batch = dict(kwargs), len(step.lengths)
    names = _parameters(type(model).forward)
    prefix = "decoder_" * model.config.is_encoder_decoder
    mask = kwargs.get(name := f"{prefix}attention_mask")
    if mask is None and (not prefix or name in names) and _can_add_mask(model, step):
        mask = step.lengths.new_ones(batch, step.total)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        kwargs[name] = _dense(mask.long())
    if (
        not prefix
        and (positions := kwargs.get("position_ids")) is not None
        and positions.dim() == 2
    ):
        kwargs["position_ids"] = _dense(positions.expand(batch, -1))
    if type(model).__module__.startswith("transformers.models."):
        # The first is the default, and `generate()` passes on the second though only it reads that.
        if model.config.return_dict:
            kwargs.setdefault("return_dict", True)
        if "tokenizer" not in names:
            kwargs.pop("tokenizer", None)
    return dict(sorted(kwargs.items()))


@functools.lru_cache(64)
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _dense(tensor: Tensor) -> Tensor:
    """Dynamo tells one stride of a size-1 dimension from another."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _can_add_mask(model: Any, step: Step) -> bool:
    """A mask of ones lets calls with and without padding, or without a past, share a graph."""
    if step.keep is not None or step.new > _LONGEST_MASKED_PROMPT:
        return False
    if step.total > step.new:
        return True
    # In a first call without a mask, each attention layer decides whether it is causal.
    causal = [vars(part).get("is_causal") for part in model.get_decoder().modules()]
    across = len(step) if model.config.is_encoder_decoder else 0
    return causal.count(False) <= across <= causal.count(True)
