"""Pads a step to a few sizes, for a device that compiles or records anew for each shape."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .step import Pool, Step
from .transformers_internals import uses_sdpa

_SMALLEST = 16


def bucket(count: int) -> int:
    """A decoding step keeps its one token."""
    return count if count == 1 else max(1 << (count - 1).bit_length(), _SMALLEST)


def needs_only_a_causal_mask(config: Any) -> bool:
    """A padded step makes the mask itself."""
    return (
        not config.is_encoder_decoder
        and config.get_text_config() is config
        and getattr(config, "is_causal", True)
        and not getattr(config, "alibi", False)
        and uses_sdpa(config)
        and not getattr(config, "sliding_window", None)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
    )


def can_pad(config: Any, kwargs: dict[str, Any]) -> bool:
    mask = kwargs.get("attention_mask")
    return (
        needs_only_a_causal_mask(config)
        and all(kwargs.get(name) is not None for name in ("input_ids", "position_ids"))
        and (mask is None or mask.dim() == 2)
        and isinstance(kept := kwargs.get("logits_to_keep"), int)
        and kept == 1
        and not any(kwargs.get(name) for name in ("output_hidden_states", "output_attentions"))
    )


class _PaddedStep(Step):
    """Its `total` is all the room in the pages, but a model that asks still learns its past."""

    def __init__(self, step: Step, lengths: Tensor, new: int, keep: Tensor) -> None:
        super().__init__(Pool(step.pages, step.scales, step.table), lengths, keep.shape[-1], new)
        self.keep, self.past = keep, step.total - step.new

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past + self.new if layer_idx in self.written else self.past


def _capacity(step: Step) -> int:
    return step.table.shape[1] * step.pages.shape[4]


def _keep(step: Step, mask: Tensor | None, device: torch.device | str) -> Tensor:
    keep = torch.ones(len(step.lengths), 1, 1, _capacity(step), dtype=torch.bool, device=device)
    if mask is not None:
        keep[:, 0, 0, : step.total] = mask.to(device)
    return keep


def with_padded_keys(step: Step, kwargs: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
    """Then all of a generation's decoding steps have the same sizes."""
    keep = _keep(step, kwargs.get("attention_mask"), step.lengths.device)
    return _PaddedStep(step, step.lengths, step.new, keep), kwargs | {"attention_mask": None}


def with_padded_tokens(step: Step, kwargs: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
    """The keys too. All is done on the host, or XLA would compile for each length.

    The extra tokens come last, where no real one sees them and the next step overwrites them.
    """
    past, device = step.total - step.new, step.lengths.device
    new = min(bucket(step.new), _capacity(step) - past)
    inputs = {
        name: F.pad(kwargs[name].cpu(), (0, new - step.new))
        for name in ("input_ids", "position_ids")
    }
    inputs["logits_to_keep"] = torch.tensor([step.new - 1])
    lengths = torch.full(step.lengths.shape, past + new, dtype=torch.int32).to(device)
    keep = _keep(step, kwargs.get("attention_mask"), "cpu").to(device)
    moved = {name: x.to(device) for name, x in inputs.items()}
    return _PaddedStep(step, lengths, new, keep), kwargs | moved | {"attention_mask": None}
