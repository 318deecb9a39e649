"""Every use of a name that transformers does not export, and so may change in any release.

Nothing here fails for want of a name. A feature asks `lacking` first, and where the answer is not
None, leaves the work to transformers. tests/test_transformers_internals.py pins each name.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..messages import require

require("transformers", "qcompile.KVCache")
import transformers  # noqa: E402


class Name(NamedTuple):
    """Something in one of transformers' modules, and the parameters that we need it to have."""

    module: str
    path: str
    parameters: tuple[str, ...] = ()

    def find(self) -> Any:
        """None if it is missing or has changed."""
        try:
            module = importlib.import_module(f"transformers.{self.module}")
            found = functools.reduce(getattr, self.path.split("."), module)
        except (ImportError, AttributeError):
            return None
        if self.parameters and not set(self.parameters) <= set(_parameters(found)):
            return None
        return found


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def lacking(names: Iterable[Name]) -> str | None:
    """The reason why a feature that needs these names cannot run, if there is one."""
    paths = ", ".join(name.path for name in names if name.find() is None)
    return f"transformers {transformers.__version__} lacks or changed {paths}" if paths else None


_FULL_LAYER = Name("cache_utils", "DynamicLayer")
_SLIDING_LAYER = Name("cache_utils", "DynamicSlidingWindowLayer", ("sliding_window",))
_PREPARE_CACHE = Name(
    "generation.utils",
    "GenerationMixin._prepare_cache_for_generation",
    ("generation_config", "model_kwargs", "max_cache_length"),
)
_GET_PROCESSORS = Name("generation.utils", "GenerationMixin._get_logits_processor")
_PROBING_CACHE = Name("generation.continuous_batching.cache", "HookedDummyCache")
BATCHING_MANAGER = Name("generation.continuous_batching", "ContinuousBatchingManager")
MEMORY_REPORT = Name("generation.continuous_batching.utils", "get_device_and_memory_breakdown")
BATCHING_CONFIG = Name(
    "generation.configuration_utils",
    "ContinuousBatchingConfig",
    ("page_size", "num_blocks", "num_sectors", "max_batch_tokens", "max_memory_percent"),
)

_SAMPLE = Name(
    "generation.utils",
    "GenerationMixin._sample",
    ("input_ids", "logits_processor", "stopping_criteria", "generation_config", "streamer"),
)
_PREFILL = Name(
    "generation.utils",
    "GenerationMixin._prefill",
    ("input_ids", "generation_config", "model_kwargs", "is_first_iteration"),
)
_PREPARE_INPUTS = Name(
    "generation.utils", "GenerationMixin.prepare_inputs_for_generation", ("next_sequence_length",)
)
_UPDATE_INPUTS = Name(
    "generation.utils",
    "GenerationMixin._update_model_kwargs_for_generation",
    ("outputs", "model_kwargs", "is_encoder_decoder"),
)
_GOES_ON = Name("generation.utils", "GenerationMixin._has_unfinished_sequences")
_DECODER_RESULT = Name("generation.utils", "GenerateDecoderOnlyOutput")
_ENCODER_DECODER_RESULT = Name("generation.utils", "GenerateEncoderDecoderOutput")

FOR_KV_CACHE = (_FULL_LAYER, _SLIDING_LAYER)
FOR_PAGING = (*FOR_KV_CACHE, _PREPARE_CACHE)
FOR_MIN_LENGTH = (_GET_PROCESSORS,)
LOOP_PARTS = (_SAMPLE, _PREPARE_INPUTS, _UPDATE_INPUTS, _GOES_ON)
"""The methods that our loop does not call for each token."""
_WHISPERS_INPUTS = Name(
    "models.whisper.modeling_whisper",
    "WhisperForConditionalGeneration.prepare_inputs_for_generation",
    ("input_ids", "attention_mask"),
)
_LIKE_STOCK = (_WHISPERS_INPUTS,)
"""Overrides that add only positions, and those count up by one for each token like any others."""
FOR_LOOP = (*LOOP_PARTS, _PREFILL, _DECODER_RESULT, _ENCODER_DECODER_RESULT)
FOR_BATCHING = (_PROBING_CACHE, BATCHING_MANAGER, MEMORY_REPORT, BATCHING_CONFIG)

# Base classes must exist even where the feature is off.
FullLayer: Any = _FULL_LAYER.find() or object
SlidingLayer: Any = _SLIDING_LAYER.find() or object

CACHE = (
    "cache"
    if "cache" in _parameters(transformers.GenerationMixin.prepare_inputs_for_generation)
    else "past_key_values"
)
"""What models call their cache, among their arguments and in their output."""


def uses_sdpa(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == "sdpa"


def masks_its_windows(model: torch.nn.Module) -> bool:
    """Some models have a window only in that transformers' cache forgets what lies before it."""
    makers = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
    sources = {inspect.getmodule(kind) for kind in set(map(type, model.modules()))}
    return any(hasattr(source, name) for source in sources for name in makers)


class GenerationOverrides:
    """Stands in for the private steps of `generate()`, and passes on what they made."""

    __slots__ = ()

    overrides: ClassVar[tuple[str, ...]] = (
        "_prepare_cache_for_generation",
        "_get_logits_processor",
    )
    _original: Callable[[str], Any]

    def replace_cache(self, cache: Any, generation_config: Any, expected_length: int) -> Any:
        """The cache to use in place of the one that `generate()` has made."""
        raise NotImplementedError

    def before_search(self, generation_config: Any) -> None:
        raise NotImplementedError

    def replace_processor(self, processor: Any) -> Any:
        raise NotImplementedError

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        prepare = self._original("_prepare_cache_for_generation")
        if lacking(FOR_PAGING):
            return prepare(*args, **kwargs)
        call = dict(zip(_parameters(_PREPARE_CACHE.find())[1:], args, strict=False)) | kwargs
        inputs = call.get("model_kwargs", {})
        is_given = inputs.get(CACHE) is not None
        result = prepare(*args, **kwargs)
        if not is_given and inputs.get(CACHE) is not None:
            length = call.get("max_cache_length", 0) + 1
            inputs[CACHE] = self.replace_cache(inputs[CACHE], call["generation_config"], length)
        return result

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = self._original("_get_logits_processor")(*args, **kwargs)
        self.before_search(args[0] if args else kwargs["generation_config"])
        return type(processors)(map(self.replace_processor, processors))


@functools.cache
def divert_loop(diversion: Callable[..., Any]) -> None:
    """Has `generate()` call `diversion(loop, model, ...)` in place of its loop, `loop(model, ...)`.

    `generate()` looks the loop up on the model's class, so no attribute of a model can do this.
    """
    if (loop := _SAMPLE.find()) is not None:

        @functools.wraps(loop)
        def diverted(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return diversion(loop, model, *args, **kwargs)

        transformers.GenerationMixin._sample = diverted  # type: ignore[assignment]


def is_stock(part: Name, method: Any) -> bool:
    """Whether a model's method does what this one of `LOOP_PARTS` does."""
    like = (name for name in _LIKE_STOCK if name.path == getattr(method, "__qualname__", None))
    return any(method is name.find() for name in (part, *like))


def options_of_loop(generation_config: Any) -> set[str]:
    """The options that are set, among those that transformers' loop reads."""
    read = inspect.unwrap(_SAMPLE.find()).__code__.co_names
    given = vars(generation_config)
    return {name for name in read if name[0] != "_" and given.get(name) not in (None, False)}


def pad_token(generation_config: Any) -> int | None:
    token = generation_config._pad_token_tensor
    return None if token is None else int(token)


def prefill(model: Any, ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    is_first = not generation_config.is_assistant
    return model._prefill(ids, generation_config, model_kwargs, is_first_iteration=is_first)


def after_one_token(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """What `generate()` keeps of a model's arguments, after a call that gave `outputs`."""
    has_encoder = model.config.is_encoder_decoder
    update = model._update_model_kwargs_for_generation
    return dict(update(outputs, dict(model_kwargs), is_encoder_decoder=has_encoder))


def result_of_loop(model: Any, **fields: Any) -> Any:
    kind = _ENCODER_DECODER_RESULT if model.config.is_encoder_decoder else _DECODER_RESULT
    return kind.find()(**fields)


def is_probing_cache(cache: object) -> bool:
    """Continuous batching runs the model on one of these, to learn the shapes of its keys."""
    return isinstance(cache, _PROBING_CACHE.find() or ())
