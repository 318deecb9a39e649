"""Pads a step to a few sizes, for a device that compiles anew for each shape."""

from typing import Any

import torch
import torch.nn.functional as F

from .step import Pool, Step
from .transformers_internals import uses_sdpa

_SMALLEST = 16


def bucket(count: int) -> int:
    """A decoding step keeps its one token."""
    return count if count == 1 else max(1 << (count - 1).bit_length(), _SMALLEST)


def can_pad(config: Any, kwargs: dict[str, Any]) -> bool:
    """The mask is made here, so the model must need no other than the causal one."""
    mask = kwargs.get("attention_mask")
    return (
        not config.is_encoder_decoder
        and config.get_text_config() is config
        and getattr(config, "is_causal", True)
        and not getattr(config, "alibi", False)
        and uses_sdpa(config)
        and not getattr(config, "sliding_window", None)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and all(kwargs.get(name) is not None for name in ("input_ids", "position_ids"))
        and (mask is None or mask.dim() == 2)
        and isinstance(kept := kwargs.get("logits_to_keep"), int)
        and kept == 1
        and not any(kwargs.get(name) for name in ("output_hidden_states", "output_attentions"))
    )


def padded(step: Step, kwargs: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
    """The extra tokens come last, where no real one sees them and the next step overwrites them."""
    capacity, past = step.table.shape[1] * step.pages.shape[4], step.total - step.new
    new, device = min(bucket(step.new), capacity - past), step.lengths.device
    keep = torch.ones(len(step.lengths), 1, 1, capacity, dtype=torch.bool)
    if (mask := kwargs.get("attention_mask")) is not None:
        keep[:, 0, 0, : step.total] = mask.cpu()
    inputs = {
        name: F.pad(kwargs[name].cpu(), (0, new - step.new))
        for name in ("input_ids", "position_ids")
    }
    inputs["logits_to_keep"] = torch.tensor([step.new - 1])
    lengths = torch.full(step.lengths.shape, past + new, dtype=torch.int32).to(device)
    larger = Step(Pool(step.pages, step.scales, step.table), lengths, capacity, new)
    larger.keep = keep.to(device)
    moved = {name: x.to(device) for name, x in inputs.items()}
    return larger, kwargs | moved | {"attention_mask": None}
