"""`qcompile.load`: a compiled transformers model that holds packed weights and no float ones."""

import copy
import dataclasses
import glob
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..config import Config
from ..formats import packing, rounding
from ..formats.format import Layout, Quantized
from ..frontend.in_place import compile
from ..kernels.cpu.linear import allocate_packed
from ..kernels.interface import FLOATS
from ..weights.layers import QuantizedEmbedding, QuantizedLinear, float_matrix
from ..weights.module_formats import chosen_layouts, round_and_pack
from . import own
from .description import Description, describe
from .files import Tensors, find_folder
from .reader import Reader

_QUANTIZATION_PARTS = (
    "qweight",
    "qzeros",
    "scales",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
)


def load(folder_or_hub_id: str | Path, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Reads a quantized checkpoint as it is, or quantizes a float one layer by layer.

    `dtype` is that of the activations and the other weights. It defaults to the checkpoint's.
    """
    Config(**options)
    tensors = Tensors(find_folder(folder_or_hub_id))
    description = describe(tensors)
    options = _with_defaults(options, description.reader)
    dtype = dtype or description.config.dtype or torch.float32
    if dtype not in FLOATS:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
    loader = _Loader(tensors, description, Config(**options), dtype)
    model = loader.build()
    model.name_or_path = model.config.name_or_path = str(folder_or_hub_id)
    if loader.expanded and Config(**options).weight_dtype != "float":
        options["skip"] = (*Config(**options).skip, *map(glob.escape, loader.expanded))
    return compile(model, **options)


def _with_defaults(options: dict[str, Any], reader: Reader | None) -> dict[str, Any]:
    """A saved model keeps its options, and what another tool left in float stays in float."""
    if reader is None:
        return options
    defaults = (
        reader.settings["options"] if isinstance(reader, own.Own) else {"weight_dtype": "float"}
    )
    environment = Config()
    unset = {
        f.name for f in dataclasses.fields(Config) if getattr(environment, f.name) == f.default
    }
    return {n: v for n, v in defaults.items() if n in unset and n in own.SAVED_OPTIONS} | options


class _Loader:
    def __init__(
        self, tensors: Tensors, description: Description, config: Config, dtype: torch.dtype
    ) -> None:
        self.tensors, self.description, self.config, self.dtype = (
            tensors,
            description,
            config,
            dtype,
        )
        with torch.device("meta"):
            self.skeleton = description.model_class(copy.deepcopy(description.config))
        self.expected: dict[str, Tensor] = self.skeleton.state_dict(keep_vars=True)
        self.modules: dict[str, nn.Module] = dict(
            self.skeleton.named_modules(remove_duplicate=False)
        )
        transforms = get_model_conversion_mapping(self.skeleton)
        self.renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self.converters = [t for t in transforms if isinstance(t, WeightConverter)]
        self.state: dict[str, Tensor] = {}
        self.packed: dict[str, tuple[Tensor, Layout]] = {}
        self.biases: dict[str, Tensor] = {}
        self.expanded: list[str] = []
        """Quantized modules of a kind that cannot hold packed bytes."""

    def build(self) -> Any:
        if self.description.reader is not None:
            self._read_quantized(self.description.reader)
        self._read_floats()
        model, report = self.description.model_class.from_pretrained(
            None, config=self.description.config, state_dict=self.state, dtype=self.dtype,
            generation_config=self.description.generation_config, output_loading_info=True,
            use_kernels=False,
        )  # fmt: skip
        for name in sorted(report["missing_keys"]):
            self.tensors.fail(name, "is missing")
        self._install(model)
        return model

    def _name_in_model(self, key: str) -> str | None:
        """None for a tensor that the model lacks, or that transformers merges or splits."""
        prefix = self.skeleton.base_model_prefix
        name, converter = rename_source_key(
            key, self.renamings, self.converters, prefix, self.expected
        )
        if name not in self.expected and key in self.expected:
            return key
        return name if converter is None and name in self.expected else None

    def _aliases(self, name: str) -> list[str]:
        """The modules that hold one parameter."""
        return [n.rpartition(".")[0] for n, x in self.expected.items() if x is self.expected[name]]

    def _can_drop_float(self, name: str) -> bool:
        """An embedding of another class may compute with its weight's dtype or values."""
        return all(
            path in self.packed or type(self.modules[path]) is nn.Embedding
            for path in self._aliases(name)
        )

    def _keep(self, key: str, name: str, weight: Tensor | None) -> None:
        """transformers gets a weight that takes no memory in the place of one that is packed."""
        if weight is None:
            weight = torch.zeros((), dtype=self.dtype).expand(self.expected[name].shape)
        self.state[key] = weight

    def _read_quantized(self, reader: Reader) -> None:
        for key in list(self.tensors.unread):
            if key.rpartition(".")[2] in reader.unused:
                del self.tensors.unread[key]
        parts = (key.rpartition(".") for key in self.tensors.files)
        for layer in dict.fromkeys(layer for layer, _, part in parts if part in reader.markers):
            key = f"{layer}.weight"
            path = (name := self._name_in_model(key) or "").rpartition(".")[0]
            module = self.modules[path]
            matrix = module.weight if isinstance(module, nn.Linear) else float_matrix(module)
            if not name or matrix is None:
                if len(features := reader.features(layer)) != 2:
                    self.tensors.fail(key, f"has shape {features}; only matrices are supported")
                self.state[key] = rounding.dequantize(reader.read(layer, *features)).to(self.dtype)
                self.expanded += [path] if name else []
                continue
            weight = reader.read(layer, *matrix.shape)
            self.packed[path] = _pack(weight)
            if f"{path}.bias" not in self.expected and f"{layer}.bias" in self.tensors:
                self.biases[path] = self.tensors.read(f"{layer}.bias", matrix.shape[:1], FLOATS)
            if self._can_drop_float(name) or not isinstance(reader, own.Own):
                self._keep(key, name, None)

    def _read_floats(self) -> None:
        layouts = chosen_layouts(self.skeleton, self.config)
        for key in list(self.tensors.unread):
            if (name := self._name_in_model(key)) is None:
                if key.rpartition(".")[2] in _QUANTIZATION_PARTS:
                    self.tensors.fail(key, "belongs to no layer of the stated quantization format")
                self.state[key] = self.tensors.read(key).clone()
                continue
            dtypes = (
                (*FLOATS, torch.float64) if isinstance(self.expected[name], nn.Parameter) else ()
            )
            tensor = self.tensors.read(key, self.expected[name].shape, dtypes)
            paths = self._aliases(name) if name.endswith(".weight") else []
            # A tied layer with a tensor of its own in the file may have other values.
            for path in (p for p in paths if p in layouts):
                if path not in self.packed or f"{path}.weight" == name:
                    matrix = tensor if isinstance(self.modules[path], nn.Linear) else tensor.T
                    matrix = matrix if matrix.dtype in FLOATS else matrix.float()
                    self.packed[path] = round_and_pack(matrix, layouts[path]), layouts[path]
            is_packed = bool(paths) and f"{name.rpartition('.')[0]}" in self.packed
            if not is_packed and self._is_only_copy(name, paths):
                is_packed = self._can_drop_float(name)
            self._keep(key, name, None if is_packed else tensor.clone())

    def _is_only_copy(self, name: str, paths: list[str]) -> bool:
        """Whether an embedding's tensor is all that the file has for the layers tied to it."""
        layers = [path for path in paths if path in self.packed]
        stored = self.tensors.files.keys()
        return bool(layers) and not any(
            key.startswith(f"{path}.") and "bias" not in key for path in layers for key in stored
        )

    def _install(self, model: nn.Module) -> None:
        scheme = self.config.for_device("cpu").activation_scheme
        by_weight = {}
        for path, (packed, layout) in self.packed.items():
            module = model.get_submodule(path)
            bias: Any = module.bias
            if path in self.biases and self.biases[path].any():
                bias = nn.Parameter(self.biases[path].to(self.dtype, copy=True))
            by_weight[id(self.expected[f"{path}.weight"])] = layer = QuantizedLinear(
                packed, layout, bias, scheme
            )
            model.set_submodule(path, layer.eval())
        for path, module in list(model.named_modules(remove_duplicate=False)):
            tied = by_weight.get(id(self.expected.get(f"{path}.weight")))
            if (
                tied is not None
                and isinstance(module, nn.Embedding)
                and 0 in module.weight.stride()
            ):
                model.set_submodule(
                    path, QuantizedEmbedding(tied, self.dtype, module.padding_idx).eval()
                )


def _pack(weight: Quantized) -> tuple[Tensor, Layout]:
    layout = Layout(weight.format, len(weight.codes), weight.in_features)
    return allocate_packed(layout).copy_(packing.pack(weight)), layout
