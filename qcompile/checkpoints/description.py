"""What a checkpoint says of itself: the model, and how its layers are quantized."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from . import own
from .files import OWN_WEIGHTS, Tensors, parse_json, read_json
from .folder import CheckpointError
from .foreign import READERS
from .reader import Reader

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


class Architecture(NamedTuple):
    model_class: Any
    config: Any

    def skeleton(self) -> Any:
        """The model, with tensors that have no values."""
        with torch.device("meta"):
            return self.model_class(copy.deepcopy(self.config))


class Description(NamedTuple):
    architecture: Architecture
    generation_config: Any
    reader: Reader | None
    """None for a float checkpoint."""


def describe(tensors: Tensors) -> Description:
    snapshot = tensors.snapshot
    reader: Reader | None = None
    if own.METADATA_KEY in tensors.metadata:
        source = snapshot.folder / OWN_WEIGHTS
        reader = own.Own(parse_json(tensors.metadata[own.METADATA_KEY], source), source, tensors)
    # People edit the config files, so the copies in the metadata serve only a file on its own.
    if reader is not None and CONFIG not in snapshot:
        entries, generation = reader.settings["config"], reader.settings["generation_config"]
    else:
        entries, generation, source = read_json(snapshot, CONFIG), None, snapshot.folder / CONFIG
    if GENERATION_CONFIG in snapshot:
        generation = read_json(snapshot, GENERATION_CONFIG)
    stated = entries.pop("quantization_config", None) or entries.pop("compression_config", None)
    reader = reader or _foreign_reader(stated, source, tensors)
    if generation is not None:
        generation = transformers.GenerationConfig.from_dict(generation)
    return Description(architecture_of(entries, source), generation, reader)


def architecture_of(entries: dict[str, Any], source: Path) -> Architecture:
    """From the entries of a `config.json`."""
    if (model_type := entries.get("model_type", "")) not in transformers.CONFIG_MAPPING:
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
    return Architecture(model_class, config)


def _foreign_reader(settings: Any, source: Path, tensors: Tensors) -> Reader | None:
    snapshot = tensors.snapshot
    for method, reader in READERS.items():
        if (name := reader.settings_file) is not None and name in snapshot:
            source = source if settings else snapshot.folder / name
            settings = {"quant_method": method} | read_json(snapshot, name) | (settings or {})
    if not settings:
        return None
    method = str(settings.get("quant_method")).strip().lower().replace("_", "-")
    if method not in READERS:
        raise CheckpointError(
            f"{source}: quant_method={method!r} is not supported; qcompile reads {list(READERS)}"
        )
    return READERS[method](settings, source, tensors)
