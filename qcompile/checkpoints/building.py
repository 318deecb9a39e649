"""Builds a model from a checkpoint's tensors, of which every one must find its place."""

from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_PRETRAINING_MAPPING

from ..config import Config
from ..formats import packing, rounding
from ..formats.format import Layout
from ..kernels.cpu.linear import allocate_packed
from ..kernels.interface import FLOATS
from ..serving.transformers_internals import checkpoint_renamer
from ..weights.calibrated import Calibration
from ..weights.layers import QuantizedEmbedding, QuantizedLinear
from ..weights.linear_layers import linear_layers
from ..weights.module_formats import chosen_layouts, round_and_pack
from ..weights.watch import content_hash
from . import own
from .description import Architecture, Description
from .files import Tensors
from .reader import Reader
from .unpacking import needed_in_float, put_layer, unpack_layer

_WEIGHT_DTYPES = (*FLOATS, torch.float64)


class Builder:
    """A key is a tensor's name in the file, a name that in the model, and a path a module's."""

    def __init__(
        self, tensors: Tensors, description: Description, config: Config, dtype: torch.dtype
    ) -> None:
        self.tensors, self.description = tensors, description
        self.config, self.dtype = config, dtype
        self.skeleton = description.architecture.skeleton()
        self.rename = checkpoint_renamer(self.skeleton)
        self.expected: dict[str, Tensor] = self.skeleton.state_dict(keep_vars=True)
        self.holders: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.expected.items():
            self.holders[id(tensor)].append(_path_of(name))
        self.layers = linear_layers(self.skeleton)
        self.layouts = chosen_layouts(self.skeleton, self.layers, config)

        self.state: dict[str, Tensor] = {}
        """By key, for `from_pretrained`."""
        self.bits: dict[str, tuple[Tensor, Layout]] = {}
        """By path, each quantized layer's packed weight."""
        self.biases: dict[str, Tensor] = {}
        """By path, those that only the checkpoint has."""
        self.stored: set[str] = set()
        """The paths whose `weight` the file has in float."""
        self.dequantized: list[str] = []

    def build(self) -> tuple[Any, list[str]]:
        """Also returns the paths of quantized weights that it holds in float, with their values."""
        reader = self.description.reader
        quantized = {} if reader is None else self._read_quantized(reader)
        names = filter(None, map(self._name_of, self.tensors.unread))
        self.stored = {_path_of(name) for name in names if name.endswith(".weight")}
        for path, key in quantized.items():
            self._stand_in_for_quantized(path, key)
        for key in list(self.tensors.unread):
            self._read_float(key, quantized)
        model = self._instantiate()
        self._install(model)
        return model, self.dequantized

    def _name_of(self, key: str) -> str | None:
        """None for a tensor that the model lacks, or that transformers merges or splits."""
        name, is_converted = self.rename(key)
        return name if name in self.expected and not is_converted else None

    def _read_quantized(self, reader: Reader) -> dict[str, str]:
        """Returns the key that each quantized layer's float weight would have, by path."""
        for key in list(self.tensors.unread):
            if key.rpartition(".")[2] in reader.unused and self._name_of(key) is None:
                del self.tensors.unread[key]
        keys = {}
        parts = (key.rpartition(".") for key in self.tensors.files)
        for prefix in dict.fromkeys(prefix for prefix, _, part in parts if part in reader.markers):
            path = _path_of(self._name_of(key := f"{prefix}.weight") or "")
            if path in self.layers:
                self._read_layer(reader, prefix, path)
                keys[path] = key
            else:
                if len(features := reader.features(prefix)) != 2:
                    self.tensors.fail(key, f"has shape {features}; only matrices are supported")
                self.state[key] = rounding.dequantize(reader.read(prefix, *features)).to(self.dtype)
                self.dequantized += [path] if path else []
            if key in self.tensors.unread:
                self.tensors.fail(key, "is a second weight for a layer that is stored quantized")
        return keys

    def _read_layer(self, reader: Reader, prefix: str, path: str) -> None:
        outputs, inputs = self.layers[path].matrix.shape
        weight = reader.read(prefix, outputs, inputs)
        layout = Layout(weight.format, outputs, inputs)
        self.bits[path] = allocate_packed(layout).copy_(packing.pack(weight)), layout
        has_only_stored_bias = f"{path}.bias" not in self.expected and self._is_packed(path)
        if has_only_stored_bias and f"{prefix}.bias" in self.tensors:
            self.biases[path] = self.tensors.read(f"{prefix}.bias", [outputs], FLOATS)

    def _is_replaceable(self, path: str) -> bool:
        layer = self.layers[path]
        return layer.is_plain and not (layer.is_read_by_owner and layer.is_transposed)

    def _is_packed(self, path: str) -> bool:
        return path in self.bits and self._is_replaceable(path)

    def _sharing_weight(self, path: str) -> list[str]:
        return self.holders[id(self.expected[f"{path}.weight"])]

    def _needs_floats(self, path: str) -> bool:
        """An embedding of another class may compute with its weight's dtype or values."""
        is_plain_table = type(self.skeleton.get_submodule(path)) is nn.Embedding
        return not (self._is_packed(path) or is_plain_table)

    def _placeholder(self, path: str) -> Tensor:
        """For transformers, in the place of a weight that is packed. It takes no memory."""
        return torch.zeros((), dtype=self.dtype).expand(self.expected[f"{path}.weight"].shape)

    def _stand_in_for_quantized(self, path: str, key: str) -> None:
        sharing = self._sharing_weight(path)
        in_float = [other for other in sharing if self._needs_floats(other)]
        # Our own file has a tied weight in float only if it is the one that was rounded.
        if isinstance(self.description.reader, own.Own) and self.stored.intersection(in_float):
            return
        if self.stored.issuperset(in_float):
            self.state[key] = self._placeholder(path)
        else:
            values = rounding.dequantize(packing.unpack(*self.bits[path]))
            self.state[key] = self.layers[path].oriented(values).to(self.dtype).contiguous()

    def _read_float(self, key: str, quantized: dict[str, str]) -> None:
        name, is_converted = self.rename(key)
        target = self.expected.get(name)
        shape = None if target is None or is_converted else target.shape
        tensor = self.tensors.read(key, shape)
        if isinstance(target, nn.Parameter) and tensor.dtype not in _WEIGHT_DTYPES:
            cause = "has no scale under a name that the stated quantization format gives it"
            self.tensors.fail(key, f"is {tensor.dtype}, and {cause}")
        if shape is None or not name.endswith(".weight"):
            self.state[key] = tensor.clone()
            return
        path = _path_of(name)
        sharing = self._sharing_weight(path)
        # A tied layer with a tensor of its own in the file may have other values.
        served = [p for p in sharing if p == path or (p not in self.stored and p not in quantized)]
        for other in served:
            if other in self.layouts and self._is_replaceable(other):
                matrix, layout = self.layers[other].oriented(tensor), self.layouts[other]
                matrix = matrix if matrix.dtype in FLOATS else matrix.float()
                self.bits[other] = round_and_pack(matrix, layout), layout
        is_packed = any(map(self._is_packed, served)) and not any(map(self._needs_floats, served))
        self.state[key] = self._placeholder(path) if is_packed else tensor.clone()

    def _instantiate(self) -> Any:
        model_class, config = self.description.architecture
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=self.state, dtype=self.dtype,
            generation_config=self.description.generation_config, output_loading_info=True,
            use_kernels=False,
        )  # fmt: skip
        for name in sorted(report["missing_keys"]):
            self.tensors.fail(name, "is missing")
        if unused := set(report["unexpected_keys"]):
            unused -= self._of_other_heads()
        if unused:
            self._refuse_unused(unused)
        return model

    def _of_other_heads(self) -> set[str]:
        """A float checkpoint may keep the heads of its pretraining, which this class leaves out."""
        config = self.description.architecture.config
        head: Any = MODEL_FOR_PRETRAINING_MAPPING.get(type(config), None)
        if self.description.reader is not None or head is None:
            return set()
        names = Architecture(head, config).skeleton().state_dict()
        return {*names, *(name.removeprefix(f"{head.base_model_prefix}.") for name in names)}

    def _refuse_unused(self, names: set[str]) -> NoReturn:
        """transformers has already left out those that the model's class says are of no use."""
        keys = [key for key in self.state if key in names or self.rename(key)[0] in names]
        first, *others = keys or sorted(names)
        if first not in self.tensors:  # It stands for the parts of a quantized layer.
            parts = (key for key in self.tensors.files if _path_of(key) == _path_of(first))
            first = next(parts, first)
        rest = f", nor have {', '.join(others[:4])}{', ...' * (len(others) > 4)}" if others else ""
        self.tensors.fail(
            first,
            f"has no place in {type(self.skeleton).__name__} or in the stated quantization "
            f"format{rest}",
        )

    def _install(self, model: nn.Module) -> None:
        packed = list(filter(self._is_packed, self.bits))
        for path in packed:
            self._install_packed(model, path)
        read = [path for path in packed if self.layers[path].is_read_by_owner]
        for path in needed_in_float(model, read):
            unpack_layer(model, model.get_submodule(path))
        for path, (bits, layout) in self.bits.items():
            if isinstance(module := model.get_submodule(path), QuantizedLinear):
                continue
            if self.layouts.get(path) == layout:
                # Compiling then takes these bits, where it would have rounded them again.
                content = content_hash(module.get_parameter("weight").detach())
                Calibration(bits, layout, content).attach(module)
            else:
                self.dequantized.append(path)

    def _install_packed(self, model: nn.Module, path: str) -> None:
        bias: Any = getattr(model.get_submodule(path), "bias", None)
        if path in self.biases and self.biases[path].any():
            bias = nn.Parameter(self.biases[path].to(self.dtype, copy=True))
        scheme = self.config.for_device("cpu").activation_scheme
        layer = QuantizedLinear(*self.bits[path], bias, scheme, self.dtype)
        put_layer(model, path, layer)
        for other in self._sharing_weight(path):
            table = model.get_submodule(other)
            if type(table) is nn.Embedding and 0 in table.weight.stride():
                put_layer(
                    model,
                    other,
                    QuantizedEmbedding(layer.weight, layer.layout, table, None, self.dtype),
                )


def _path_of(name: str) -> str:
    return name.rpartition(".")[0]
