"""qcompile as a transformers quantizer. Importing this module registers it.

It is imported with transformers' models, so it leaves the rest of qcompile until a model loads.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoints import transformers_internals as internals
from ..checkpoints.settings import METHOD, WEIGHTS_KEY, take_settings
from ..config import Config

if TYPE_CHECKING:
    from ..checkpoints.building import Builder


class QuantizationConfig(internals.QuantizationSettings):  # type: ignore[misc]
    """Makes `from_pretrained` return a compiled model. It takes `qcompile.compile`'s options."""

    def __init__(self, **options: Any) -> None:
        options.pop("quant_method", None)
        options.pop(WEIGHTS_KEY, None)
        config = Config(**options)
        self.quant_method = METHOD
        for name in (name for name, value in options.items() if value is not None):
            value = getattr(config, name)
            setattr(self, name, str(value) if isinstance(value, Path) else value)

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "quant_method"}


class Quantizer(internals.Quantizer):  # type: ignore[misc]
    """Packs the matrices as they are read, and leaves the other tensors to transformers."""

    is_trainable = is_compileable = True
    is_qat_trainable = True
    """Without this, `Trainer` refuses to train the parameters that are still in float."""

    settings: dict[str, Any] | None = None
    """What the checkpoint's config says of its own quantization."""
    builder: "Builder | None" = None
    has_read = False

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, **__: Any) -> None:
        internals.insist_on(internals.FOR_LOADING, "loading a model with qcompile")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        from ..checkpoints.installing import finish

        assert self.builder is not None
        builder, self.builder = self.builder, None
        self.quantization_config = QuantizationConfig(**finish(model, builder))
        model.config.quantization_config = self.quantization_config
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        from ..checkpoints.unpacking import unpack_model

        return unpack_model(model).to(dtype)


def _choose_quantizer(
    original: Any, config: Any, quantization_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers would let the checkpoint's settings choose, and drop the caller's."""
    given = quantization_config
    if _method(given or internals.stated_settings(config)) != METHOD or kwargs.get("gguf_file"):
        return original(config, given, *args, **kwargs)
    from ..checkpoints.checkpoint import foreign_reader

    settings = take_settings(config)
    # Refuses a format now, before its weights are downloaded.
    foreign_reader(settings, Path(config.name_or_path, "config.json"))
    if _method(settings) == METHOD and WEIGHTS_KEY in (settings or {}):
        internals.name_weights(config, dict(settings or {})[WEIGHTS_KEY])
    ours = QuantizationConfig(**dict(given or {}))
    quantizer, *rest = original(config, ours, *args, **kwargs)
    quantizer.settings = settings
    return quantizer, *rest


def _method(settings: Any) -> Any:
    is_plain = isinstance(settings, dict)
    return settings.get("quant_method") if is_plain else getattr(settings, "quant_method", None)


def _read_weights(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """The model has no values yet. transformers gets its float tensors, under their final names."""
    quantizer = load_config.hf_quantizer
    # An adapter is read with the same arguments, after the model.
    if not isinstance(quantizer, Quantizer) or quantizer.has_read:
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    from ..checkpoints.building import Builder
    from ..checkpoints.checkpoint import opened

    with opened(state_dict, checkpoint_files, quantizer.settings) as checkpoint:
        builder = Builder(model, checkpoint, quantizer.quantization_config.options, load_config)
        floats = builder.read()
    quantizer.builder, quantizer.has_read = builder, True
    as_they_are = dataclasses.replace(load_config, weight_mapping=[])
    report, offloaded = original(model, floats, None, as_they_are)
    internals.leave_empty(model, report, builder.packed_names)
    return report, offloaded


def _finalize(original: Any, model: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Packed layers go in after transformers' initialization, which expects float ones."""
    report, quantizer = original(model, load_config, *args, **kwargs), load_config.hf_quantizer
    if isinstance(quantizer, Quantizer) and quantizer.builder is not None:
        from ..checkpoints.installing import install

        install(model, quantizer.builder)
    return report


def _run_experts(*args: Any, **kwargs: Any) -> Any:
    from ..weights.experts import run_experts

    return run_experts(*args, **kwargs)


internals.register(METHOD, QuantizationConfig, Quantizer, _run_experts)
internals.wrap_loading(_choose_quantizer, _read_weights, _finalize)
