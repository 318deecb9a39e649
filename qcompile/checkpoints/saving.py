"""`qcompile.save`."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import Config
from ..formats import packing
from ..formats.format import Quantized
from ..frontend.in_place import config_of
from ..parsing import one_of
from ..torch_internals.dynamo import unwrap
from ..weights.calibrated import Calibration
from ..weights.layers import QuantizedLinear, float_matrix
from ..weights.module_formats import chosen_layouts, round_and_pack
from . import compressed_tensors, own
from .files import OWN_WEIGHTS, read_json

_FORMAT = one_of("qcompile", "compressed_tensors")


def save(model: Any, folder: str | Path, format: str = "qcompile") -> None:
    """Writes a transformers model quantized as it is compiled, or by default if it is not."""
    module, folder = unwrap(model), Path(folder).expanduser()
    if not isinstance(module, PreTrainedModel) or hasattr(module, "peft_config"):
        raise TypeError(
            "qcompile.save takes a transformers model without adapters, got "
            f"{type(module).__name__}; merge adapters first, or use qcompile.export"
        )
    try:
        is_own = _FORMAT(format) == "qcompile"
    except ValueError:
        raise ValueError(
            f'format="{format}" is not supported; use qcompile or compressed-tensors'
        ) from None
    weights = OWN_WEIGHTS if is_own else "model.safetensors"
    _check_folder(folder, weights)
    folder.mkdir(parents=True, exist_ok=True)
    # Nothing in the folder changes until every file is whole.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        (_write_own if is_own else _write_compressed)(module, config_of(module), Path(scratch))
        files = sorted(Path(scratch).iterdir(), key=lambda path: path.name != weights)
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in files:
            path.replace(folder / path.name)


def _check_folder(folder: Path, weights: str) -> None:
    others = [path for path in folder.glob("*.safetensors") if path.name != weights]
    if weights != OWN_WEIGHTS and (folder / weights).exists():
        settings = read_json(folder / "config.json").get("quantization_config") or {}
        others += [folder / weights] * (settings.get("quant_method") != "compressed-tensors")
    if others := others + list(folder.glob("pytorch_model*.bin")):
        raise FileExistsError(f"{others[0]} is a checkpoint of another kind; save to a new folder")


def _layers(model: nn.Module, config: Config, rotated: bool) -> Iterator[tuple[str, Quantized]]:
    layouts = chosen_layouts(model, config)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            yield name, packing.unpack(module.weight.detach().cpu(), module.layout)
        elif (layout := layouts.get(name)) is not None:
            matrix, known = float_matrix(module), Calibration.of(module)
            assert matrix is not None
            if known and known.layout == layout and known.applies(module.get_parameter("weight")):
                yield name, packing.unpack(known.packed.cpu(), layout)
            elif rotated:
                yield name, packing.unpack(round_and_pack(matrix.cpu(), layout), layout)
            elif not isinstance(module, nn.Linear):
                raise ValueError(f"{name} is a Conv1D, which compressed-tensors cannot hold")
            elif module is not model.get_output_embeddings():  # type: ignore[operator]
                yield name, compressed_tensors.round_unrotated(matrix.cpu(), layout)


def _float_state(model: nn.Module, quantized: set[str]) -> dict[str, Tensor]:
    """Without the quantized weights, the plain embeddings tied to them, and second names."""
    state = model.state_dict(keep_vars=True)
    packed = {id(state.pop(f"{name}.weight")) for name in quantized}
    kept: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in state.items():
        holder = model.get_submodule(name.rpartition(".")[0])
        reads_packed = type(holder) is nn.Embedding or not tensor.is_floating_point()
        if id(tensor) not in packed or not reads_packed:
            kept.setdefault(id(tensor), (name, tensor.detach().cpu().contiguous()))
    return dict(kept.values())


def _config_entries(model: Any) -> dict[str, Any]:
    dtype = str(model.dtype).removeprefix("torch.")
    known = next(c for c in type(model).__mro__ if c.__module__.startswith("transformers."))
    entries: dict[str, Any] = json.loads(model.config.to_json_string())
    return entries | {"architectures": [known.__name__], "dtype": dtype}


def _write_own(model: Any, config: Config, folder: Path) -> None:
    """The weights' file has the configs too, so that replacing that one file replaces the save."""
    tensors: dict[str, Tensor] = {}
    layers = {}
    for name, weight in _layers(model, config, rotated=True):
        layers[name] = {
            "format": str(weight.format),
            "shape": [len(weight.codes), weight.in_features],
        }
        tensors |= {f"{name}.{part}": x.contiguous() for part, x in own.encode(weight).items()}
    options, entries, generation = (
        config.for_device(model.device.type),
        _config_entries(model),
        None,
    )
    if model.can_generate():
        generation = json.loads(model.generation_config.to_json_string())
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    saved = {
        "version": own.VERSION,
        "layers": layers,
        "options": {name: getattr(options, name) for name in own.SAVED_OPTIONS},
        "config": entries,
        "generation_config": generation,
    }
    tensors |= _float_state(model, set(layers))
    safetensors.torch.save_file(
        tensors, folder / OWN_WEIGHTS, {own.METADATA_KEY: json.dumps(saved)}
    )
    (folder / "config.json").write_text(json.dumps(entries, indent=2))


def _write_compressed(model: Any, config: Config, folder: Path) -> None:
    tensors: dict[str, Tensor] = {}
    groups = {}
    for name, weight in _layers(model, config, rotated=False):
        groups[name], parts = compressed_tensors.encode(name, weight)
        tensors |= {f"{name}.{part}": x.contiguous() for part, x in parts.items()}
    if not groups:
        raise ValueError("no layer is quantized; use save_pretrained for a float model")
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    settings = compressed_tensors.settings_for(groups, [n for n in linears if n not in groups])
    tensors |= _float_state(model, set(groups))
    # transformers knows the names that other engines expect for this architecture.
    model.save_pretrained(folder, state_dict=tensors, max_shard_size=2**62)
    entries = _config_entries(model) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(entries, indent=2))
