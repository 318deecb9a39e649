"""What checkpoints take from inside transformers. tests/test_checkpoint_internals.py pins it."""

import copy
import functools
import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..serving.transformers_internals import Name, lacking

_CHOOSE = Name("modeling_utils", "get_hf_quantizer", ("config", "quantization_config"))
_READ = Name(
    "modeling_utils",
    "PreTrainedModel._load_pretrained_model",
    ("model", "state_dict", "checkpoint_files", "load_config"),
)
_FINALIZE = Name("modeling_utils", "PreTrainedModel._finalize_model_loading", ("load_config",))
_IGNORE = Name("modeling_utils", "PreTrainedModel._adjust_missing_and_unexpected_keys")
_RENAMING = Name("core_model_loading", "WeightRenaming")
_CONVERTER = Name("core_model_loading", "WeightConverter")
_RENAME = Name("core_model_loading", "rename_source_key", ("weight_renamings", "weight_converters"))
_NATURAL_ORDER = Name("core_model_loading", "dot_natural_key")
_REVERT = Name("core_model_loading", "revert_weight_conversion", ("model", "state_dict"))
_SAVE_CODE = Name("dynamic_module_utils", "custom_object_save", ("config",))
_FILE_SIZE = Name("utils.hub", "convert_file_size_to_int")
_EXPERTS = Name("integrations.moe", "ALL_EXPERTS_FUNCTIONS")
_ADD_SETTINGS = Name("quantizers", "register_quantization_config")
_ADD_QUANTIZER = Name("quantizers", "register_quantizer")
GGUF_SETTINGS = Name("integrations.ggml", "GGUF_CONFIG_MAPPING")
GGUF_NAMES = Name("modeling_gguf_pytorch_utils", "get_gguf_hf_weights_map", ("processor",))
GGUF_PROCESSORS = Name("modeling_gguf_pytorch_utils", "TENSOR_PROCESSORS")
GGUF_PROCESSOR = Name("modeling_gguf_pytorch_utils", "TensorProcessor")

FOR_LOADING = (
    _CHOOSE, _READ, _FINALIZE, _IGNORE, _RENAMING, _CONVERTER, _RENAME, _NATURAL_ORDER, _EXPERTS,
)  # fmt: skip
FOR_EXPORTING = (_REVERT,)
FOR_SHARDING = (_FILE_SIZE,)
FOR_GGUF = (GGUF_SETTINGS, GGUF_NAMES, GGUF_PROCESSORS, GGUF_PROCESSOR)

# Base classes must exist even where the feature is off.
Quantizer: Any = Name("quantizers", "HfQuantizer").find() or object
QuantizationSettings: Any = (
    Name("utils.quantization_config", "QuantizationConfigMixin").find() or object
)


def insist_on(names: Iterable[Name], feature: str) -> None:
    """For a feature whose work transformers cannot do in our place."""
    if (reason := lacking(names)) is not None:
        raise ImportError(f"{feature} cannot run: {reason}. It works with transformers 5.27")


def register(method: str, settings: type, quantizer: type, experts: Callable[..., Any]) -> None:
    if not lacking([_ADD_SETTINGS, _ADD_QUANTIZER, _EXPERTS]):
        _ADD_SETTINGS.find()(method)(settings)
        _ADD_QUANTIZER.find()(method)(quantizer)
        _EXPERTS.find().register(method, experts)


def wrap_loading(*wrappers: Callable[..., Any]) -> None:
    """Of `from_pretrained`'s choice of a quantizer, its reading and its last step.

    Each wrapper gets the original first. A quantizer's own hooks cannot take over another method's
    checkpoint, and see its tensors only as those of the whole file, mapped until the end.
    """
    if not lacking(FOR_LOADING):
        for name, wrapper in zip((_CHOOSE, _READ, _FINALIZE), wrappers, strict=True):
            *path, member = name.path.split(".")
            module = importlib.import_module(f"transformers.{name.module}")
            wrapped = functools.wraps(name.find())(functools.partial(wrapper, name.find()))
            owner = functools.reduce(getattr, path, module)
            setattr(owner, member, staticmethod(wrapped) if path else wrapped)


def stated_settings(config: Any) -> Any:
    parts = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def name_weights(config: Any, file_name: str | None) -> None:
    """Says which file `from_pretrained` reads. None undoes it."""
    vars(config).pop("transformers_weights", None)
    if file_name is not None:
        config.transformers_weights = file_name


def leave_empty(model: Any, report: Any, names: Collection[str]) -> None:
    """transformers then neither initializes nor ties these parameters, nor reports them."""
    report.missing_keys -= set(names)
    for name in names:
        mark_initialized(model.get_parameter(name))
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in names or source in names:
            del model.all_tied_weights_keys[target]
    # Its record of how to undo its conversions is empty, and without one it looks them up.
    model._weight_conversions = None


def not_ignored(model: Any, missing: set[str], unused: set[str]) -> tuple[set[str], set[str]]:
    """Without the names that the model's class says may be missing, or are of no use."""
    report = SimpleNamespace(missing_keys=missing, unexpected_keys=unused)
    _IGNORE.find()(model, report)
    return report.missing_keys, report.unexpected_keys


class Conversions:
    """transformers' way from the tensors of a file to a model's parameters."""

    def __init__(self, model: Any, transforms: Iterable[Any], has_final_names: bool) -> None:
        """With `has_final_names`, a model wrote the file as it was, and no value is converted."""
        self._model, self._has_final_names = model, has_final_names
        self._state, self._rename = model.state_dict(), _RENAME.find()
        self._renamings, converters = (
            [each for each in transforms if isinstance(each, kind.find())]
            for kind in (_RENAMING, _CONVERTER)
        )
        self._converters = [] if has_final_names else converters
        self._found: dict[str, tuple[str, str | None]] = {}
        self.order: Callable[[str], Any] = _NATURAL_ORDER.find()
        """Keys must come in this order, since some renamings count what they have seen."""

    def target(self, key: str) -> str:
        """The name of the first parameter that a tensor goes into."""
        if key not in self._found:
            scope = self._model.base_model_prefix, self._state
            plain = self._rename(key, [], [], *scope)
            found = self._rename(key, self._renamings, self._converters, *scope)
            is_final = self._has_final_names and plain[0] in self._state
            is_misled = found[0] not in self._state and key in self._state
            self._found[key] = plain if is_final or is_misled else found
        return self._found[key][0]

    def is_direct(self, key: str, shape: tuple[int, ...]) -> bool:
        """Whether a tensor of this shape is its parameter as it stands."""
        self.target(key)
        if self._found[key][1] is None:
            return True
        tensor = torch.empty(shape, device="meta")
        return any(result is tensor for result in self.convert({key: tensor}).values())

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Takes the tensors of one target, and gives parameters by name."""
        name, first = self.target(key := next(iter(tensors))), self._found[key][1]
        if first is None:
            return {name: tensors[key]}
        converter = copy.deepcopy(next(c for c in self._converters if first in c.source_patterns))
        for key in sorted(tensors, key=self.order):
            converter.add_tensor(name, key, self._found[key][1], tensors[key])
        results = converter.convert(name, model=self._model, config=self._model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model's tensors, named and divided as in the checkpoints of its architecture."""
    insist_on(FOR_EXPORTING, 'qcompile.save(format="compressed-tensors")')
    return dict(_REVERT.find()(model, state))


def file_size(size: int | str) -> int:
    """The bytes of a size such as "5GB"."""
    insist_on(FOR_SHARDING, "max_shard_size")
    return int(_FILE_SIZE.find()(size))


def has_own_code(part: Any) -> bool:
    """Whether a model's or a config's class came with its checkpoint."""
    return getattr(part, "_auto_class", None) is not None


def save_own_code(model: Any, folder: Path, entries: dict[str, Any]) -> None:
    """Copies its files, and names its classes in the config's entries."""
    for part in filter(has_own_code, (model.config, model)):
        insist_on([_SAVE_CODE], "saving a model with its own code")
        _SAVE_CODE.find()(part, folder, config=entries)


def use_own_experts(experts: Any, implementation: str) -> None:
    """For one module, whatever is set for its model later."""
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = implementation


def saves_only_adapters(model: Any) -> bool:
    """Whether `save_pretrained` leaves the model's own weights out, as after `add_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def mark_initialized(part: torch.nn.Module | Tensor) -> None:
    """A model that is built around a part without this mark gives it random weights."""
    vars(part)["_is_hf_initialized"] = True
