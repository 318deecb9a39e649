"""The arguments of the passes that follow a prompt's."""

from typing import Any

import torch
from torch import Tensor

from ..transformers_internals import CACHE


def growing_names(config: Any) -> tuple[str, str, str]:
    """What a model calls its tokens, their mask and their positions."""
    prefix = "decoder_" * config.is_encoder_decoder
    return f"{prefix}input_ids", f"{prefix}attention_mask", f"{prefix}position_ids"


class Inputs:
    """From a model's arguments for one token, makes those for tokens that come later."""

    def __init__(self, config: Any, kwargs: dict[str, Any]) -> None:
        self._config = config
        _, self._mask_name, self._positions_name = growing_names(config)
        self.kwargs = kwargs
        self._mask, positions = kwargs.get(self._mask_name), kwargs.get(self._positions_name)
        self._position = None if positions is None else positions[..., -1:]
        self._keeps_some_logits = isinstance(kwargs.get("logits_to_keep"), int)

    def after(self, skipped: int, count: int) -> dict[str, Any]:
        """For `count` tokens, of which the first comes `skipped` places after that one."""
        kwargs = {**self.kwargs}
        if self._mask is not None:
            kwargs[self._mask_name] = torch.constant_pad_nd(self._mask, (0, skipped + count - 1), 1)
        if (position := self._position) is not None:
            steps = torch.arange(skipped, skipped + count, dtype=position.dtype, device="cpu")
            kwargs[self._positions_name] = position + steps
        if self._keeps_some_logits:
            kwargs["logits_to_keep"] = count
        return kwargs

    def of_rows(self, rows: Tensor) -> "Inputs | None":
        """Leaves the cache alone. None if there is an argument whose rows are not known."""
        known = {self._mask_name, self._positions_name, "attention_mask", "inputs_embeds"}
        kwargs = {}
        for name, value in self.kwargs.items():
            if name in known and isinstance(value, Tensor) and value.dim() == 2 + ("emb" in name):
                kwargs[name] = value if len(value) == 1 else value[rows]
            elif name == "encoder_outputs" and _has_only_states(value):
                kwargs[name] = type(value)(last_hidden_state=value.last_hidden_state[rows])
            elif name in (CACHE, "tokenizer") or isinstance(value, int | None):
                kwargs[name] = value
            else:
                return None
        return Inputs(self._config, kwargs)


def _has_only_states(outputs: Any) -> bool:
    return isinstance(outputs, dict) and list(outputs) == ["last_hidden_state"]
