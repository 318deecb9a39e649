"""`qcompile.save`."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn
from transformers import PreTrainedModel

from ..config import Config
from ..frontend.forward import is_compiled
from ..frontend.in_place import config_of
from ..parsing import one_of
from ..torch_internals.dynamo import unwrap
from ..weights.layers import QuantizedLinear, float_matrix, is_packed
from . import contents, own
from .architecture import config_class_for, model_class_for, skeleton_of
from .companions import copy_companions
from .files import CONFIG, GENERATION_CONFIG, OWN_FILES, WEIGHTS, parse_json
from .folder import replacing_files
from .for_other_engines import compressed_checkpoint
from .settings import METHOD, WEIGHTS_KEY
from .ties import tie_groups
from .transformers_internals import file_size, has_own_code, save_own_code
from .writing import write_weights

_FORMAT = one_of("qcompile", "compressed_tensors")
_SHARD_SIZE = 5_000_000_000
"""A save holds one shard in memory beside the model."""


def save(
    model: Any,
    folder: str | Path,
    format: str = "qcompile",
    *,
    max_shard_size: int | str | None = None,
) -> None:
    """Writes a transformers model quantized as it is compiled, or by default if it is not.

    The tokenizer and the pooling come from where the model was loaded.
    """
    module, folder = _transformers_model(model), Path(folder).expanduser()
    try:
        is_own = _FORMAT(format) == "qcompile"
    except ValueError:
        raise ValueError(
            f'format="{format}" is not supported; use qcompile or compressed-tensors'
        ) from None
    if is_own:
        _save(module, folder, config_of(module), max_shard_size)
    elif max_shard_size is None:
        _save_for_other_engines(module, folder, config_of(module))
    else:
        raise ValueError("max_shard_size is for qcompile's own format")
    copy_companions(module, folder)


def save_packed(model: Any, folder: str | Path, max_shard_size: int | str | None) -> None:
    """Like `save`, but a model that is not compiled keeps its float layers as they are."""
    module, config = _transformers_model(model), config_of(model)
    if not is_compiled(module):
        layers = [layer for layer in module.modules() if isinstance(layer, QuantizedLinear)]
        scheme = layers[0].activation_scheme if layers else "dynamic"
        config = Config(weight_dtype="float", activation_scheme=scheme)
    _save(module, Path(folder), config, max_shard_size)


def _transformers_model(model: Any) -> Any:
    module = unwrap(model)
    if not isinstance(module, PreTrainedModel) or hasattr(module, "peft_config"):
        raise TypeError(
            "qcompile.save takes a transformers model without adapters, got "
            f"{type(module).__name__}; merge adapters first, or use qcompile.export"
        )
    return module


def _save(model: Any, folder: Path, config: Config, max_shard_size: int | str | None) -> None:
    entries, generation = contents.config_entries(model), contents.generation_entries(model)
    ties = tie_groups(_rebuilt(model, entries, folder))
    size = _SHARD_SIZE if max_shard_size is None else file_size(max_shard_size)
    resolved = config.for_device(model.device.type)
    options = {name: getattr(resolved, name) for name in own.SAVED_OPTIONS}
    metadata = {"options": options, "config": entries, "generation_config": generation}
    with replacing_files(folder, outdated=OWN_FILES) as scratch:
        _check_folder(folder, OWN_FILES)
        weights = write_weights(model, config, ties, metadata, scratch, size)
        save_own_code(model, scratch, entries)
        settings = {"quant_method": METHOD, WEIGHTS_KEY: weights, **options}
        _write_configs(scratch, entries | {"quantization_config": settings}, generation)


def _save_for_other_engines(model: Any, folder: Path, config: Config) -> None:
    with replacing_files(folder) as scratch:
        _check_folder(folder, WEIGHTS)
        tensors, settings = compressed_checkpoint(model, config)
        safetensors.torch.save_file(tensors, scratch / WEIGHTS, {"format": "pt"})
        entries = contents.config_entries(model) | {"quantization_config": settings}
        _write_configs(scratch, entries, contents.generation_entries(model))


def _write_configs(folder: Path, entries: Any, generation: Any) -> None:
    for name, content in ((CONFIG, entries), (GENERATION_CONFIG, generation)):
        if content is not None:
            (folder / name).write_text(json.dumps(content, indent=2))


def _check_folder(folder: Path, ours: str) -> None:
    others = [path for path in folder.glob("*.safetensors") if not path.match(ours)]
    if ours == WEIGHTS and (folder / WEIGHTS).exists():
        entries = parse_json((folder / CONFIG).read_bytes(), folder / CONFIG)
        method = (entries.get("quantization_config") or {}).get("quant_method")
        others += [folder / WEIGHTS] * (method != "compressed-tensors")
    if others := others + list(folder.glob("pytorch_model*.bin")):
        raise FileExistsError(
            f"{others[0]} is a checkpoint of another kind, which qcompile.save never replaces; "
            "save to a new folder"
        )


def _rebuilt(model: Any, entries: dict[str, Any], folder: Path) -> nn.Module:
    """Loading builds the model from its config alone, so no other change to it would last."""
    try:
        entries = parse_json(json.dumps(entries), folder)
        if has_own_code(model):
            config, model_class = type(model.config).from_dict(entries), type(model)
        else:
            config = config_class_for(entries, folder).from_dict(entries)
            model_class = model_class_for(config, folder)
        skeleton: nn.Module = skeleton_of(model_class, config)
    except (ValueError, TypeError) as error:
        difference: str | None = str(error)
    else:
        difference = _first_difference(model, skeleton)
    if difference is not None:
        raise ValueError(
            f"qcompile.save refuses a {type(model).__name__} that qcompile.load could not build "
            f"again from its config: {difference}. qcompile.export takes any model"
        )
    return skeleton


def _first_difference(model: nn.Module, skeleton: nn.Module) -> str | None:
    state, expected = contents.named_state(model), skeleton.state_dict()
    for name in state | expected:
        path, _, member = name.rpartition(".")
        if name not in state:
            return f"{name} is not among its parameters, as after parametrizing or pruning"
        tensor, module = state[name]
        if is_packed(module):
            continue
        if name not in expected:
            return f"the config has no {name}"
        if tensor.shape != expected[name].shape:
            return f"{name} is {list(tensor.shape)}, not {list(expected[name].shape)}"
        built = skeleton.get_submodule(path)
        is_replaced = member == "weight" and type(module) is not type(built)
        if is_replaced and (float_matrix(module) is None) != (float_matrix(built) is None):
            return f"{path} is a {type(module).__name__}, not a {type(built).__name__}"
    return None
