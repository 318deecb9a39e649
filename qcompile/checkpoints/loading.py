"""`qcompile.load`: finds and opens a checkpoint, and leaves the rest to `from_pretrained`."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from ..config import OPTIONS, Config
from . import companions, hub
from .architecture import chosen_class, config_class_for
from .opening import Opened, open_folder
from .settings import METHOD

_PASSED_ON = {
    *inspect.signature(transformers.PreTrainedModel.from_pretrained).parameters,
    "attn_implementation", "experts_implementation", "device_map", "dtype", "torch_dtype",
    "generation_config", "key_mapping", "low_cpu_mem_usage", "max_memory", "output_loading_info",
    "proxies", "trust_remote_code", "use_kernels",
} - {"kwargs", "model_args", "pretrained_model_name_or_path"}  # fmt: skip


def load(folder_or_hub_id: str | Path, *, model_class: Any = None, **keywords: Any) -> Any:
    """Reads a quantized checkpoint as it is, or quantizes a float one layer by layer.

    The keywords are qcompile's options and those of `from_pretrained`. `model_class` is a model's
    class or an Auto class, and defaults to the one that was saved.
    """
    options = dict(keywords.pop("quantization_config", None) or {})
    options |= {name: keywords[name] for name in OPTIONS if name in keywords}
    options.pop("quant_method", None)
    Config(**options)
    where = {name: keywords[name] for name in hub.KEYWORDS if keywords.get(name) is not None}
    source = hub.Source(folder_or_hub_id, **where)
    variant, gguf_file = keywords.pop("variant", None), keywords.pop("gguf_file", None)
    if (
        path := Path(folder_or_hub_id).expanduser()
    ).suffix.lower() == ".gguf" and not path.is_dir():
        source.name, gguf_file = path.parent, path.name
    rest = {name: x for name, x in keywords.items() if name not in (*OPTIONS, *hub.KEYWORDS)}
    with contextlib.ExitStack() as closing:
        if gguf_file is None:
            opened = open_folder(source, variant, closing)
        else:
            from .gguf.file import open_gguf

            opened = open_gguf(source, gguf_file, closing)
        result = _from_pretrained(opened, model_class, options, rest)
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = str(folder_or_hub_id)
    companions.remember(model, source, gguf_file)
    return result


def _from_pretrained(
    opened: Opened, model_class: Any, options: dict[str, Any], keywords: dict[str, Any]
) -> Any:
    passed = {name: keywords.pop(name) for name in list(keywords) if name in _PASSED_ON}
    config = passed.pop("config", None)
    if config is None:
        config, keywords = config_class_for(opened.entries, opened.source).from_dict(
            opened.entries, return_unused_kwargs=True, **keywords
        )
    # What is left is no entry of the config, and so most likely a misspelled option.
    Config(**keywords)
    if opened.generation is not None:
        generation_config = transformers.GenerationConfig.from_dict(opened.generation)
        passed.setdefault("generation_config", generation_config)
    dtypes = (passed.pop(name, None) for name in ("dtype", "torch_dtype"))
    given = [dtype for dtype in dtypes if dtype not in (None, "auto")]
    model_class, config = chosen_class(model_class, config, opened.source)
    return model_class.from_pretrained(
        None,
        config=config,
        state_dict=opened.checkpoint,
        quantization_config={"quant_method": METHOD, **options},
        dtype=given[0] if given else config.dtype or torch.float32,
        **{"use_kernels": False} | passed,
    )
