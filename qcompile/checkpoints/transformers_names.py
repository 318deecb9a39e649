"""How transformers turns the tensors of a file into those of a model, and back."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def checkpoint_renamer(model: Any) -> Callable[[str], tuple[str, bool]]:
    """For a tensor's name in a file: its name in the model, and whether it is merged or split."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def rename(key: str) -> tuple[str, bool]:
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        return (key, False) if name not in state and key in state else (name, pattern is not None)

    return rename


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model's tensors, named and divided as in the checkpoints of its architecture."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, state))


def saves_only_adapters(model: Any) -> bool:
    """Whether `save_pretrained` leaves the model's own weights out, as after `add_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def mark_initialized(module: nn.Module) -> None:
    """A model that is built around a module without this mark gives it random weights."""
    vars(module)["_is_hf_initialized"] = True
