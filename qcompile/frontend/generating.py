"""Makes transformers' own `generate()` run on a paged cache, in a handful of graphs."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from ..config import Config
from ..kernels.interface import FLOATS
from ..serving import batching, buckets, min_length
from ..serving.cache import Geometry, KVCache, dynamic_cache, pageable_layers
from ..serving.chunking import chunk_size, multimodal_items, step_budget
from ..serving.step import Step
from .forward import CompiledForward, suspended

_RAW_MULTIMODAL = set(MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL) - {"mm_encoder_outputs"}


def generates(module: object) -> bool:
    return isinstance(module, GenerationMixin)


def _own_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _with_own_cache(cache: Any, own: Any) -> Any:
    """The copy shares the cross-attention cache, and the record of which layers have filled it."""
    if not isinstance(cache, EncoderDecoderCache):
        return own
    cache = copy.copy(cache)
    cache.self_attention_cache = own
    return cache


def _dense(tensor: Tensor) -> Tensor:
    """Dynamo tells a view from a copy, and one stride of a size-1 dimension from another."""
    return tensor.clone(memory_format=torch.contiguous_format)


class GeneratingForward(CompiledForward):
    overrides = (
        "_prepare_cache_for_generation", "_prefill", "_get_logits_processor",
        "init_continuous_batching",
    )  # fmt: skip
    module: Any

    _shape: tuple[int, ...] | None = None
    """The cache's layers, heads and head size, or nothing if it cannot be paged."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "past_key_values" in kwargs and "cache" not in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        cache = kwargs.get("cache")
        if batching.is_probe(cache):
            with suspended():
                return self.as_written(*args, **kwargs)
        if batching.can_split(cache, kwargs):
            return batching.run_split(self._run_step, kwargs, self._options().kv_cache_dtype)
        if isinstance(_own_cache(cache), KVCache) and len(args) <= 1:
            return self._run_paged(
                dict(zip([self.module.main_input_name], args, strict=False)) | kwargs
            )
        return super().run(args, kwargs)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(step := kwargs.get("cache"), Step) and step.keep is not None:
            kwargs["attention_mask"] = step.mask()
        return super().as_written(*args, **kwargs)

    def _run_paged(self, kwargs: dict[str, Any]) -> Any:
        cache, prefix = kwargs["cache"], "decoder_" * self.module.config.is_encoder_decoder
        tokens = kwargs.get(f"{prefix}input_ids")
        if tokens is None:
            tokens = kwargs.get(f"{prefix}inputs_embeds")
        own = _own_cache(cache)
        geometry = None if tokens is None else self._geometry(kwargs, tokens)
        if tokens is None or geometry is None:
            return super().run((), kwargs)
        step = own.begin(*tokens.shape[:2], geometry)
        total = step.total
        if geometry.device.type == "xla" and buckets.can_pad(self.module.config, kwargs):
            step, kwargs = buckets.padded(step, kwargs)
        output = self._run_step(step, kwargs)
        own.length = total
        if isinstance(output, tuple):
            return tuple(cache if _own_cache(item) is step else item for item in output)
        if output.get("cache") is not None:
            output["cache"] = cache
        return output

    def _run_step(self, step: Step, kwargs: dict[str, Any]) -> Any:
        """Gives each call the same arguments in the same layout, whatever search made it."""
        kwargs = kwargs | {"cache": _with_own_cache(kwargs.get("cache"), step)}
        if not self.module.config.is_encoder_decoder:
            batch, mask = len(step.lengths), kwargs.get("attention_mask")
            if mask is None and step.keep is None:
                mask = step.lengths.new_ones(batch, step.total)
            if isinstance(mask, Tensor) and mask.dim() == 2:
                kwargs["attention_mask"] = _dense(mask.long())
            if (positions := kwargs.get("position_ids")) is not None and positions.dim() == 2:
                kwargs["position_ids"] = _dense(positions.expand(batch, -1))
        return super().run((), dict(sorted(kwargs.items())))

    def _options(self) -> Config:
        return self.config.for_device(self.module.device.type)

    def _geometry(self, kwargs: dict[str, Any], like: Tensor) -> Geometry | None:
        if self._shape is None:
            self._shape = self._probe(kwargs)
        if not self._shape or (dtype := self.module.dtype) not in FLOATS:
            return None
        layers, heads, size = self._shape
        return Geometry(layers, heads, size, dtype, like.device)

    def _probe(self, kwargs: dict[str, Any]) -> tuple[int, ...] | None:
        """Runs one token, since configs have no common way to state what a layer caches."""
        model, inputs = self.module, {}
        own: Any = dynamic_cache(model.config)
        cache, batch = own, 1
        if not pageable_layers(own) or "cache" not in inspect.signature(self).parameters:
            return ()
        if model.config.is_encoder_decoder:
            if (encoded := kwargs.get("encoder_outputs")) is None:
                return None
            cache = EncoderDecoderCache(own, dynamic_cache(model.config))
            inputs["encoder_outputs"], batch = encoded, len(encoded[0])
        ids = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        inputs["decoder_input_ids" if inputs else "input_ids"] = ids
        with suspended(), torch.no_grad(), torch.random.fork_rng([]):
            self.as_written(**inputs, cache=cache, use_cache=True)
        held = [x for layer in own.layers for x in (layer.keys, layer.values)]
        shapes = {None if x is None else (x.device, *x.shape[1:]) for x in held}
        if len(shapes) > 1 or (shape := shapes.pop()) is None or shape[2] != 1:
            return ()
        return len(own.layers), shape[1], shape[3]

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = self._original("_get_logits_processor")(*args, **kwargs)
        return type(processors)(map(min_length.faster, processors))

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], generation_mode: Any,
        batch_size: int, max_cache_length: int,
    ) -> None:  # fmt: skip
        given = model_kwargs.get("cache") is not None
        self._original("_prepare_cache_for_generation")(
            generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
        )
        cache, options = model_kwargs.get("cache"), self._options()
        if given or cache is None or generation_config.cache_implementation is not None:
            return
        wanted = options.kv_cache_dtype != "auto"
        if not wanted and self.module.device.type not in ("cpu", "xla"):
            return
        is_plain = type(_own_cache(cache)) is DynamicCache
        if is_plain and self._geometry(model_kwargs, next(self.module.parameters())):
            # A cache that the caller never sees needs no room to spare.
            limit = options.max_model_len
            if limit is None and not generation_config.return_dict_in_generate:
                limit = max_cache_length + 1
                if self.module.device.type == "xla":
                    limit = 2 * buckets.bucket(limit)
            own = KVCache(self.module.config, options.kv_cache_dtype, limit)
            model_kwargs["cache"] = _with_own_cache(cache, own)
        elif wanted:
            raise ValueError(
                f'kv_cache_dtype="{options.kv_cache_dtype}" needs keys and values of one shape in '
                f"every layer and nothing else, which {type(self.module).__name__} lacks; use auto"
            )

    def _prefill(
        self, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        cache = model_kwargs.get("cache")
        budget = max(step_budget(self._options(), input_ids.device) // len(input_ids), 1)
        needs_whole_prompt = (
            any(model_kwargs.get(name) is not None for name in (*_RAW_MULTIMODAL, "inputs_embeds"))
            or generation_config.output_attentions
            or generation_config.output_hidden_states
            or model_kwargs.get("logits_to_keep", 1) != 1
        )
        if (
            isinstance(cache, KVCache)
            and input_ids.shape[-1] - cache.length > budget
            and generation_config.prefill_chunk_size is None
            and not needs_whole_prompt
        ):
            items = multimodal_items(input_ids[:, cache.length :], self.module.config)
            generation_config = copy.copy(generation_config)
            generation_config.prefill_chunk_size = chunk_size(budget, items)
        return self._original("_prefill")(input_ids, generation_config, model_kwargs, **kwargs)

    def init_continuous_batching(
        self,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        settings = batching.sized(
            continuous_batching_config, workload_hints, self.module, self._options()
        )
        return self._original("init_continuous_batching")(
            generation_config, settings, workload_hints
        )
