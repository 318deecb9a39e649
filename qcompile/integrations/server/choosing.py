"""Chooses one request's tokens within a batch, just as `generate()` would choose them alone."""

from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from ...serving.decoding.search import Search
from .stops import StopFilter


def _search(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any,
    generation_config: Any, **_: Any,
) -> Search:  # fmt: skip
    return Search(input_ids, logits_processor, stopping_criteria, generation_config, None)


class RequestChooser:
    """As `serving.batching.scheduler_internals.Chooser`."""

    def __init__(self, model: Any, tokenizer: Any, prompt: list[int], settings: dict[str, Any]):
        settings = dict(settings)
        seed, stops = settings.pop("seed", None), settings.pop("stop_strings", None)
        # Later requests must not draw what follows from this one's seed.
        with torch.random.fork_rng([], enabled=seed is not None):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            ids = torch.tensor([prompt])
            alone = {"num_beams": 1, "num_return_sequences": 1, "use_cache": False}
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            self._search = model.generate(custom_generate=_search, **inputs, **alone, **settings)
        self._tokenizer = tokenizer
        self._text = DecodeStream(skip_special_tokens=True)
        self._stops = StopFilter(stops) if stops else None
        self.error: Exception | None = None

    def __call__(self, logits: Tensor, row: int) -> tuple[int, bool]:
        try:
            (token,) = self._search.extend(logits, row)
        except (RuntimeError, ValueError) as error:
            # As where the settings rule out every token. The batch's other requests go on.
            self.error = error
            return 0, True
        if self._stops is not None:
            self._stops.feed(self._text.step(self._tokenizer.backend_tokenizer, token) or "")
            if self._stops.has_stopped:
                return token, True
        return token, self._search.is_over
