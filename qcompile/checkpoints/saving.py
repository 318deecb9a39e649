"""`qcompile.save`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import Config
from ..formats import packing
from ..formats.format import Quantized
from ..frontend.forward import is_compiled
from ..frontend.in_place import config_of
from ..parsing import one_of
from ..torch_internals.dynamo import unwrap
from ..weights.layers import QuantizedLinear, float_matrix, is_packed
from ..weights.module_formats import round_and_pack
from . import contents, own
from .description import CONFIG, GENERATION_CONFIG, architecture_of
from .files import OWN_WEIGHTS, WEIGHTS, parse_json
from .folder import replacing_files
from .for_other_engines import compressed_checkpoint

_FORMAT = one_of("qcompile", "compressed_tensors")


def save(model: Any, folder: str | Path, format: str = "qcompile") -> None:
    """Writes a transformers model quantized as it is compiled, or by default if it is not."""
    module = _transformers_model(model)
    try:
        is_own = _FORMAT(format) == "qcompile"
    except ValueError:
        raise ValueError(
            f'format="{format}" is not supported; use qcompile or compressed-tensors'
        ) from None
    _save(module, Path(folder).expanduser(), config_of(module), is_own)


def save_packed(model: Any, folder: str | Path) -> None:
    """Like `save`, but a model that is not compiled keeps its float layers as they are."""
    module, config = _transformers_model(model), config_of(model)
    if not is_compiled(module):
        layers = [layer for layer in module.modules() if isinstance(layer, QuantizedLinear)]
        scheme = layers[0].activation_scheme if layers else "dynamic"
        config = Config(weight_dtype="float", activation_scheme=scheme)
    _save(module, Path(folder), config, is_own=True)


def _transformers_model(model: Any) -> Any:
    module = unwrap(model)
    if not isinstance(module, PreTrainedModel) or hasattr(module, "peft_config"):
        raise TypeError(
            "qcompile.save takes a transformers model without adapters, got "
            f"{type(module).__name__}; merge adapters first, or use qcompile.export"
        )
    return module


def _save(model: Any, folder: Path, config: Config, is_own: bool) -> None:
    weights = OWN_WEIGHTS if is_own else WEIGHTS
    entries, generation = contents.config_entries(model), contents.generation_entries(model)
    if is_own:
        _check_loadable(model, entries, folder)
    with replacing_files(folder) as scratch:
        _check_folder(folder, weights)
        if is_own:
            tensors, saved = _own_checkpoint(model, config)
            saved |= {"config": entries, "generation_config": generation}
            metadata = {own.METADATA_KEY: json.dumps(saved)}
        else:
            tensors, entries["quantization_config"] = compressed_checkpoint(model, config)
            metadata = {"format": "pt"}
        safetensors.torch.save_file(tensors, scratch / weights, metadata)
        for name, content in ((CONFIG, entries), (GENERATION_CONFIG, generation)):
            if content is not None:
                (scratch / name).write_text(json.dumps(content, indent=2))


def _check_folder(folder: Path, weights: str) -> None:
    others = [path for path in folder.glob("*.safetensors") if path.name != weights]
    if weights != OWN_WEIGHTS and (folder / weights).exists():
        entries = parse_json((folder / CONFIG).read_bytes(), folder / CONFIG)
        method = (entries.get("quantization_config") or {}).get("quant_method")
        others += [folder / weights] * (method != "compressed-tensors")
    if others := others + list(folder.glob("pytorch_model*.bin")):
        raise FileExistsError(
            f"{others[0]} is a checkpoint of another kind, which qcompile.save never replaces; "
            "save to a new folder"
        )


def _check_loadable(model: nn.Module, entries: dict[str, Any], folder: Path) -> None:
    """`load` builds the model from its config alone, so no other change to it would last."""
    try:
        skeleton = architecture_of(parse_json(json.dumps(entries), folder), folder).skeleton()
    except (ValueError, TypeError) as error:
        difference: str | None = str(error)
    else:
        difference = _first_difference(model, skeleton)
    if difference is not None:
        raise ValueError(
            f"qcompile.save refuses a {type(model).__name__} that qcompile.load could not build "
            f"again from its config: {difference}. qcompile.export takes any model"
        )


def _first_difference(model: nn.Module, skeleton: nn.Module) -> str | None:
    state, expected = model.state_dict(), skeleton.state_dict()
    for name in state | expected:
        path, _, member = name.rpartition(".")
        if name not in state:
            return f"{name} is not among its parameters, as after parametrizing or pruning"
        if is_packed(module := model.get_submodule(path)):
            continue
        if name not in expected:
            return f"the config has no {name}"
        if state[name].shape != expected[name].shape:
            return f"{name} is {list(state[name].shape)}, not {list(expected[name].shape)}"
        built = skeleton.get_submodule(path)
        is_replaced = member == "weight" and type(module) is not type(built)
        if is_replaced and (float_matrix(module) is None) != (float_matrix(built) is None):
            return f"{path} is a {type(module).__name__}, not a {type(built).__name__}"
    return None


def _own_checkpoint(model: Any, config: Config) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and what the metadata says of them."""

    def weights() -> Iterator[tuple[str, Quantized]]:
        yield from contents.packed_layers(model)
        for path, layer, layout in contents.layers_to_round(model, config):
            weight = contents.calibrated_weight(layer, layout)
            yield path, weight or packing.unpack(round_and_pack(layer.matrix.cpu(), layout), layout)

    tensors: dict[str, Tensor] = {}
    layers = {}
    for path, weight in weights():
        shape = [len(weight.codes), weight.in_features]
        layers[path] = {"format": str(weight.format), "shape": shape}
        tensors |= {f"{path}.{part}": x.contiguous() for part, x in own.encode(weight).items()}
    options = config.for_device(model.device.type)
    return tensors | contents.float_state(model, layers), {
        "version": own.VERSION,
        "layers": layers,
        "options": {name: getattr(options, name) for name in own.SAVED_OPTIONS},
    }
