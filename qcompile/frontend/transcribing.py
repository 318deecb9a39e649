"""Runs a speech model's detection of the language on the graphs that transcribing has."""

from contextvars import ContextVar
from typing import Any

from torch import nn
from transformers import DynamicCache, EncoderDecoderCache

from ..serving.transformers_internals import CACHE
from .generating import GeneratingForward

_detecting: ContextVar[nn.Module | None] = ContextVar("detecting", default=None)


def detects_languages(model: Any) -> bool:
    """With transformers' own code, which reads only the logits of one decoder step."""
    method = getattr(type(model), "detect_language", None)
    return getattr(method, "__module__", "").startswith("transformers.models.")


class TranscribingForward(GeneratingForward):
    __slots__ = ()

    overrides = (*GeneratingForward.overrides, "detect_language")

    def detect_language(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _detecting.set(self.module)
        try:
            return self._original("detect_language")(*args, **kwargs)
        finally:
            _detecting.reset(token)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _detecting.get() is self.module and not args:
            kwargs = self._as_first_step(dict(kwargs))
        return super().run(args, kwargs)

    def _as_first_step(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        model = self.module
        if (sound := kwargs.pop(model.main_input_name, None)) is not None:
            # The keywords that `generate()` gives the encoder, in its order.
            kwargs["encoder_outputs"] = model.get_encoder()(
                attention_mask=None,
                output_attentions=model.generation_config.output_attentions,
                output_hidden_states=model.generation_config.output_hidden_states,
                return_dict=True,
                **{model.main_input_name: sound},
            )
        cache = EncoderDecoderCache(*(DynamicCache(config=model.config) for _ in range(2)))
        cache = self.replace_cache(cache, model.generation_config, expected_length=1)
        return kwargs | {CACHE: cache, "use_cache": True}
