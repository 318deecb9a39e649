"""Measures each site's error on the user's own inputs."""

import dataclasses
import sys
from typing import Any

import torch

from ..formats.pages import DTYPES
from ..reports.explaining import explain
from ..reports.report import Report
from ..torch_internals.dynamo import is_torch_compiled, unwrap
from ..weights.binding import auditing
from ..weights.records import Record
from .forward import CompiledForward, is_compiled
from .in_place import config_of


def audit(model: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Calls the model once in float, and gives each kernel the same input as the site it replaces.

    A model that is not compiled is audited with the options it last ran under, or the defaults.
    If those ask for an 8-bit cache, a call that brings no cache gets one, as in `generate()`.
    """
    module = unwrap(model)
    run = model
    if not is_torch_compiled(model) and not is_compiled(model):
        run = CompiledForward(module, module, config_of(module))
    kwargs = _with_cache(module, kwargs)
    token = auditing.set(True)
    try:
        with torch.no_grad():
            run(*args, **kwargs)
        return dataclasses.replace(explain(module), kv_cache_dtype=_audited_cache(module))
    finally:
        auditing.reset(token)
        for record in Record.of(module):
            record.errors.clear()


def _with_cache(module: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if "transformers" not in sys.modules or kwargs.get("use_cache") is False:
        return kwargs
    from transformers import Cache, DynamicCache, EncoderDecoderCache

    from ..serving.cache import KVCache
    from ..serving.transformers_internals import CACHE
    from .generating import generates

    if not generates(module) or any(isinstance(value, Cache) for value in kwargs.values()):
        return kwargs
    options = config_of(module).for_device(module.device.type)
    if options.kv_cache_dtype == "auto":
        return kwargs
    cache: Cache = KVCache(module.config, options.kv_cache_dtype, options.max_model_len)
    if module.config.is_encoder_decoder:
        cache = EncoderDecoderCache(cache, DynamicCache())
    return kwargs | {CACHE: cache}


def _audited_cache(module: Any) -> str:
    used = {
        getattr(record.planner.places[place].site, "cache_dtype", None)
        for record in Record.of(module)
        for place in record.errors
    }
    return next((name for name, dtype in DTYPES.items() if dtype in used), "auto")
