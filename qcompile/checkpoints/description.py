"""What a checkpoint says of itself: the model, and how its layers are quantized."""

from pathlib import Path
from typing import Any, NamedTuple

import transformers

from . import own
from .compressed_tensors import CompressedTensors
from .files import OWN_WEIGHTS, CheckpointError, Tensors, parse_json, read_json
from .foreign import Awq, BlockFp8, Gptq
from .reader import Reader

_READERS: dict[str, type[Reader]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
}
_SEPARATE_SETTINGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class Description(NamedTuple):
    model_class: Any
    config: Any
    generation_config: Any
    reader: Reader | None
    """None for a float checkpoint."""


def describe(tensors: Tensors) -> Description:
    folder = tensors.folder
    reader: Reader | None = None
    if own.METADATA_KEY in tensors.metadata:
        source = folder / OWN_WEIGHTS
        saved = parse_json(tensors.metadata[own.METADATA_KEY], source)
        reader = own.Own(saved, source, tensors)
        entries, generation = saved["config"], saved["generation_config"]
    else:
        entries = read_json(source := folder / "config.json")
        generation_file = folder / "generation_config.json"
        generation = read_json(generation_file) if generation_file.exists() else None
    stated = entries.pop("quantization_config", None) or entries.pop("compression_config", None)
    reader = reader or _foreign_reader(stated, source, tensors)

    if (model_type := entries.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{source}: transformers has no model_type {model_type!r}, "
            "and no checkpoint's own code is run"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(entries)
    model_class = getattr(transformers, (config.architectures or [""])[0], None)
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        if config.architectures or type(config) not in transformers.MODEL_MAPPING:
            raise CheckpointError(f"{source}: transformers has no model {config.architectures}")
        model_class = transformers.MODEL_MAPPING[type(config)]
    if generation is not None:
        generation = transformers.GenerationConfig.from_dict(generation)
    return Description(model_class, config, generation, reader)


def _foreign_reader(settings: Any, source: Path, tensors: Tensors) -> Reader | None:
    for name, method in _SEPARATE_SETTINGS.items():
        if (path := tensors.folder / name).exists():
            source = source if settings else path
            settings = {"quant_method": method} | read_json(path) | (settings or {})
    if not settings:
        return None
    method = str(settings.get("quant_method")).strip().lower().replace("_", "-")
    if method not in _READERS:
        raise CheckpointError(
            f"{source}: quant_method={method!r} is not supported; qcompile reads {list(_READERS)}"
        )
    return _READERS[method](settings, source, tensors)
