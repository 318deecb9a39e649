"""Checks a request before the engine sees it, where a fault would reach the other requests."""

from typing import Annotated, Any

import pydantic
from pydantic import Field

_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]

_WITHOUT_EFFECT = ("bos_token_id", "pad_token_id", "transformers_version", "_from_model_config")
"""What a whole `GenerationConfig` has, if a client sends one."""
_LOWEST_TEMPERATURE = 1e-5
"""Below this, scores overflow and sampling is greedy search in effect."""


class _Settings(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    """Of `generate()`'s keywords, those that a client may set."""

    max_new_tokens: int = Field(ge=1)
    min_new_tokens: _Count | None = None
    eos_token_id: _Count | list[_Count] | None = None
    stop_strings: list[_Stop] | None = Field(None, max_length=64)
    do_sample: bool | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=1000)
    top_k: _Count | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: float | None = Field(None, gt=0, le=1000)
    no_repeat_ngram_size: _Count | None = None
    sequence_bias: dict[tuple[_Count], Annotated[float, Field(ge=-100, le=100)]] | None = None


def checked(given: dict[str, Any], prompt: list[int], limit: int | None, vocabulary: int) -> Any:
    """Keywords for `generate()`. Raises a `ValueError`, which the client gets as status 400."""
    given = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    if isinstance(given.get("stop_strings"), str):
        given["stop_strings"] = [given["stop_strings"]]
    try:
        settings = _Settings(**given)
    except pydantic.ValidationError as error:
        faults = (f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise ValueError("; ".join(faults)) from error
    if not prompt:
        raise ValueError("the prompt has no tokens")
    if (token := max([*prompt, *(x for (x,) in settings.sequence_bias or ())])) >= vocabulary:
        raise ValueError(f"token {token} is not among the model's {vocabulary}")
    if limit is not None:
        settings.max_new_tokens = min(settings.max_new_tokens, limit - len(prompt))
    if settings.temperature is not None:
        is_warm = settings.temperature >= _LOWEST_TEMPERATURE
        settings.do_sample = is_warm and settings.do_sample is not False
    if not settings.do_sample:
        settings.temperature = settings.top_k = settings.top_p = settings.min_p = None
    return {name: value for name, value in settings if value not in (None, [], {})}
