"""Makes transformers' own `generate()` run on a paged cache, in a handful of graphs."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache, GenerationMixin

from ..compiler.replaying import RECORDERS, repeating
from ..config import Config
from ..kernels.interface import FLOATS
from ..kernels.registry import kernel_for
from ..passes.graph.sites import AttentionSite
from ..serving import buckets, chunking, min_length
from ..serving import transformers_internals as internals
from ..serving.arguments import normalized
from ..serving.batching.starting import start_batching
from ..serving.cache import KVCache, is_pageable, own_cache, unpageable
from ..serving.step import Step
from ..serving.transformers_internals import CACHE
from ..torch_internals.dynamo import forward_hooks
from ..weights.notes import set_note
from .forward import CompiledForward, compiled_forward, suspended
from .looping import Loop
from .recording import Recorder
from .shortcuts import Shortcut
from .unchanged import Unchanged

_UNPAGED = "generate() runs on transformers' own cache"
_UNPAGED_BATCH = "generate_batch() runs on transformers' own cache"
_WITHOUT = {
    _UNPAGED: internals.FOR_PAGING,
    _UNPAGED_BATCH: internals.FOR_BATCHING,
    "generate() checks minimum lengths in transformers' slower way": internals.FOR_MIN_LENGTH,
}
"""What happens where transformers lacks one of the names."""

_RESERVED_NEW_TOKENS = 2048
"""On a GPU unused pages take memory too, and most texts end long before their limit."""


def generates(module: object) -> bool:
    return isinstance(module, GenerationMixin)


def _run_loop(theirs: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(forward := compiled_forward(model), GeneratingForward):
        return forward.loop.run(theirs, *args, **kwargs)
    return theirs(model, *args, **kwargs)


class GeneratingForward(internals.GenerationOverrides, CompiledForward):
    __slots__ = ("_can_batch", "_trials", "loop")

    overrides = (
        *internals.GenerationOverrides.overrides,
        "get_compiled_call",
        "init_continuous_batching",
    )
    module: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trials = chunking.Trials()
        self.loop = Loop(self, Recorder(self, self._graph_for))
        internals.divert_loop(_run_loop)
        self._can_batch = not internals.lacking(internals.FOR_BATCHING)
        for outcome, names in _WITHOUT.items():
            self._note(outcome, internals.lacking(names))

    def _note(self, outcome: str, reason: str | None) -> None:
        set_note(self.module, outcome, reason and f"{outcome}, because {reason}.")

    def _options(self) -> Config:
        return self.config.for_device(self.module.device.type)

    def _takes_cache(self) -> bool:
        return CACHE in self.__signature__.parameters

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "past_key_values" in kwargs and CACHE not in kwargs and self._takes_cache():
            kwargs[CACHE] = kwargs.pop("past_key_values")
        cache = kwargs.get(CACHE)
        if isinstance(own := own_cache(cache), KVCache):
            if len(args) <= 1:
                named = dict(zip([self.module.main_input_name], args, strict=False))
                return self._run_paged(own, named | kwargs)
        elif cache is not None and self._can_batch and internals.is_probing_cache(cache):
            with suspended():
                return self.as_written(*args, **kwargs)
        return super().run(args, kwargs)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        step = cache.step if isinstance(cache := kwargs.get(CACHE), KVCache) else None
        if step is not None and step.keep is not None:
            kwargs["attention_mask"] = step.mask()
        return super().as_written(*args, **kwargs)

    def _run_paged(self, cache: KVCache, kwargs: dict[str, Any]) -> Any:
        if cache.is_packed and cache.step is not None:
            return self._run_step(cache.step, kwargs)
        prefix = "decoder_" * self.module.config.is_encoder_decoder
        tokens = kwargs.get(f"{prefix}input_ids")
        if tokens is None:
            tokens = kwargs.get(f"{prefix}inputs_embeds")
        if tokens is None or tokens.dim() < 2 or not tokens.numel():
            return super().run((), kwargs)
        if tokens.shape[1] > 1 and (size := self._chunk_size(cache, tokens, kwargs)):
            for chunk in chunking.chunks(kwargs, cache.get_seq_length(), size):
                output = self._run_planned(cache, chunk["input_ids"], chunk)
            return output
        return self._run_planned(cache, tokens, kwargs)

    def _chunk_size(self, cache: KVCache, tokens: Tensor, kwargs: dict[str, Any]) -> int | None:
        """None if the prompt is to run whole."""
        batch, new = tokens.shape[:2]
        size = max(chunking.step_budget(self._options(), tokens.device) // batch, 1)
        if new <= size or self.module.config.is_encoder_decoder:
            return None
        past, reason = cache.get_seq_length(), None
        if not chunking.is_plain_prompt(kwargs, past):
            reason = "the call has more than token ids, or asks for more than the last logits"
        else:
            positions = kwargs.get("position_ids")
            last = past + new - 1 if positions is None else int(positions.max())
            with suspended():
                reason = self._trials.refusal(self.module, self.as_written, last)
        self._note("A prompt over the token budget ran whole", reason)
        return None if reason else size

    def _run_planned(self, cache: KVCache, tokens: Tensor, kwargs: dict[str, Any]) -> Any:
        """Makes room in the cache before the call, so that all calls can share their graphs."""
        (batch, new), device = tokens.shape[:2], tokens.device
        dtype = cache.dtype or self.module.dtype
        step = cache.begin(batch, new, dtype, device) if dtype in FLOATS else None
        if step is None:
            return self._run_unpaged(cache, tokens, kwargs)
        total, is_first = step.total, step.total == step.new
        if device.type == "xla" and self._can_pad(kwargs):
            step, kwargs = buckets.with_padded_tokens(step, kwargs)
        elif self._replays_on(device) and self._can_pad(kwargs):
            step, kwargs = buckets.with_padded_keys(step, kwargs)
        with cache.stepping(step, total), repeating(new == 1 and step.keep is not None):
            output = self._run_step(step, kwargs)
        if is_first and kwargs.get("use_cache") is not False:
            cache.check_dtype(device)
        return output

    def _run_unpaged(self, cache: KVCache, tokens: Tensor, kwargs: dict[str, Any]) -> Any:
        lengths = {layer.get_seq_length() for layer in cache.layers} - {0}
        if lengths:
            reason = "its layers differ in shape or need gradients"
            self._note("A cache left its pages for float tensors", reason)
        if len(lengths) > 1 and self._hides_no_key(cache, tokens, kwargs.get("attention_mask")):
            # Eager then makes no mask, but a trace may, of one layer's length. This one fits all.
            kwargs["attention_mask"] = tokens.new_ones(len(tokens), 1, 1, 1, dtype=torch.bool)
        return super().run((), kwargs)

    def _hides_no_key(self, cache: KVCache, tokens: Tensor, mask: Any) -> bool:
        config = self.module.config
        return (
            tokens.shape[1] == 1
            and internals.uses_sdpa(config)
            and not (config.is_encoder_decoder or any(cache.is_sliding))
            and (
                mask is None or (isinstance(mask, Tensor) and mask.dim() == 2 and bool(mask.all()))
            )
        )

    def _replays_on(self, device: torch.device) -> bool:
        """Whether a decoding step on pages can be one CUDA graph."""
        model = self.module
        return (
            device.type in RECORDERS
            and type(model).__module__.startswith("transformers.models.")
            and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
            and buckets.needs_only_a_causal_mask(model.config)
            and kernel_for(AttentionSite(64, 64, cache_dtype=torch.float16), device) is not None
        )

    def get_compiled_call(self, compile_config: Any = None) -> Any:
        """For a static cache. Inside transformers' own `torch.compile`, all would run in float."""

        def decode(*args: Any, **kwargs: Any) -> Any:
            with repeating():
                return self.module(*args, **kwargs)

        return decode

    def _can_pad(self, kwargs: dict[str, Any]) -> bool:
        return buckets.can_pad(self.module.config, kwargs) and not forward_hooks(self.module)

    def _run_step(self, step: Step, kwargs: dict[str, Any]) -> Any:
        kwargs = normalized(self.module, step, kwargs)
        return self.loop.recorder.run_step(super().run, kwargs)

    def _graph_for(self, kwargs: dict[str, Any], noted: Unchanged) -> Shortcut | None:
        """The one that `run` would take. Notes what that depends on, besides the graph's facts."""
        if (chooser := self._chooser()).surveys_each_call:
            noted.include(chooser.survey().is_current)
        return None if chooser.needs_python() else self._traced().find((), kwargs)

    def before_search(self, generation_config: Any) -> None:
        self.loop.before_search(generation_config)

    def replace_processor(self, processor: Any) -> Any:
        return min_length.faster(processor)

    def replace_cache(self, cache: Any, generation_config: Any, expected_length: int) -> Any:
        options, device = self._options(), self.module.device
        is_8_bit = options.kv_cache_dtype != "auto"
        if generation_config.cache_implementation is not None:
            return cache
        if not (is_8_bit or device.type in ("cpu", "xla") or self._replays_on(device)):
            return cache
        if reason := self._why_not_paged(own_cache(cache), generation_config, is_8_bit):
            if is_8_bit:
                raise unpageable(options.kv_cache_dtype, reason)
            self._note(_UNPAGED, reason)
            return cache
        room: int | None = expected_length
        if device.type == "xla":
            room = 2 * buckets.bucket(expected_length)
        elif device.type != "cpu":
            most = generation_config.max_new_tokens or expected_length
            room = expected_length - max(most - _RESERVED_NEW_TOKENS, 0)
        elif generation_config.return_dict_in_generate:
            # The caller may go on with it.
            room = None
        paged = KVCache(
            self.module.config, options.kv_cache_dtype, options.max_model_len, expected_length=room
        )
        paged.is_temporary = not generation_config.return_dict_in_generate
        for layer, plain in zip(paged.layers, own_cache(cache).layers, strict=True):
            if getattr(plain, "record_past", False):
                layer.activate_past_recording()
        if not isinstance(cache, EncoderDecoderCache):
            return paged
        cache.self_attention_cache = paged
        return cache

    def _why_not_paged(self, cache: Any, generation_config: Any, is_8_bit: bool) -> str | None:
        if not is_pageable(cache) or not self._takes_cache():
            return "the model caches more than keys and values"
        if self.module.dtype not in FLOATS:
            return f"the model is in {self.module.dtype}"
        if any(cache.is_sliding):
            if not internals.masks_its_windows(self.module):
                return "the model leaves its sliding window to the cache"
            if generation_config.output_attentions and not is_8_bit:
                return "attention weights are to cover only the sliding window"
        return None

    def init_continuous_batching(
        self,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
        **kwargs: Any,
    ) -> Any:
        start = functools.partial(
            self._original("init_continuous_batching"), generation_config, **kwargs
        )
        call = continuous_batching_config, workload_hints
        if not self._can_batch:
            return start(*call)
        record = functools.partial(self.loop.recorder.record, has_callbacks=False, is_chain=False)
        manager, reason = start_batching(start, *call, self.module, self._options(), record)
        self._note(_UNPAGED_BATCH, reason)
        return manager
