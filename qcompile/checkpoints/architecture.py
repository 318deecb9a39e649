"""From a config's entries to transformers' classes. No checkpoint's own code is run."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from .folder import CheckpointError


def config_class_for(entries: dict[str, Any], source: Path) -> Any:
    model_type = entries.get("model_type", "")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{source}: transformers has no model_type {model_type!r}, and no checkpoint's own "
            "code is run; pass qcompile.QuantizationConfig to from_pretrained for that"
        )
    return transformers.CONFIG_MAPPING[model_type]


def stated_class(config: Any) -> Any:
    """That of the model which was saved. None if the config names none of transformers'."""
    found = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def model_class_for(config: Any, source: Path) -> Any:
    if (found := stated_class(config)) is not None:
        return found
    if config.architectures or type(config) not in transformers.MODEL_MAPPING:
        raise CheckpointError(f"{source}: transformers has no model {config.architectures}")
    return transformers.MODEL_MAPPING[type(config)]


def chosen_class(wanted: Any, config: Any, source: Path) -> tuple[Any, Any]:
    """For None, a model's class or an Auto class. The last may choose the text model alone."""
    if wanted is None:
        return model_class_for(config, source), config
    if isinstance(wanted, type) and issubclass(wanted, transformers.PreTrainedModel):
        return wanted, config
    if not hasattr(wanted, "from_config"):
        raise TypeError(f"model_class must be a model's class or an Auto class, got {wanted!r}")
    with torch.device("meta"):
        model = wanted.from_config(copy.deepcopy(config), trust_remote_code=False)
    part = config if isinstance(config, type(model.config)) else config.get_text_config()
    part.architectures = config.architectures
    return type(model), part


def skeleton_of(model_class: Any, config: Any) -> Any:
    """The model, with tensors that have no values."""
    with torch.device("meta"):
        return model_class(copy.deepcopy(config))
