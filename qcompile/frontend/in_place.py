"""`qcompile.compile`: compiles a model where it stands, so that every way of calling it gains."""

import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from ..backend import set_log_level
from ..config import Config
from ..kernels.registry import all_kernels
from ..kernels.selection import check_kernel_names
from ..torch_internals.dynamo import unwrap
from ..weights.calibrated import Calibration
from ..weights.notes import forget_notes
from ..weights.records import Record
from .embedding import EmbeddingForward, embeds
from .forward import CompiledForward, compiled_forward, has_matrices

Model = TypeVar("Model", bound=nn.Module)


def compile(model: Model, **options: Any) -> Model:
    """Makes `model` run on qcompile's kernels, in place, and returns it.

    Compiling again replaces the options. docs/options.md lists them.
    """
    module = _module_of(model)
    config = Config(**options)
    check_kernel_names(config, all_kernels())
    _remove_forwards(module)
    if not config.disable:
        set_log_level(config)
        paths = {part: path for path, part in module.named_modules()}
        for part in dict.fromkeys(_entry_points(module)):
            _forward_type(part)(part, module, config, paths[part]).install()
    return model


def uncompile(model: Model) -> Model:
    """Undoes `qcompile.compile`, frees the packed weights and any calibration, and returns it."""
    module = _module_of(model)
    _remove_forwards(module)
    for part in module.modules():
        Calibration.remove(part)
    return model


def config_of(model: nn.Module) -> Config:
    """The options that a model is compiled with or last ran under, or else the defaults."""
    if (forward := compiled_forward(model)) is not None:
        return forward.config
    records = Record.of(model)
    return records[-1].planner.config if records else Config()


def _remove_forwards(module: nn.Module) -> None:
    forwards = list(filter(None, map(compiled_forward, module.modules())))
    if forwards:
        Record.forget(module)
    for forward in forwards:
        forward.remove()
    forget_notes(module)


def _forward_type(module: nn.Module) -> type[CompiledForward]:
    if embeds(module):
        return EmbeddingForward
    if "transformers" not in sys.modules or not hasattr(module, "generate"):
        return CompiledForward
    from .generating import GeneratingForward, generates
    from .transcribing import TranscribingForward, detects_languages

    if not generates(module):
        return CompiledForward
    return TranscribingForward if detects_languages(module) else GeneratingForward


def _module_of(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        hint = "; pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(
            f"qcompile.compile takes a torch.nn.Module, got {type(model).__name__}{hint}"
        )
    module: nn.Module = unwrap(model)
    return module


def _entry_points(module: nn.Module) -> Iterator[nn.Module]:
    """The module and the parts that may be called on their own, such as an encoder or a head.

    Layers in a list are only ever called by their owner. Inside a traced call a part is inlined.
    """
    yield module
    for child in filter(has_matrices, module.children()):
        yield from _entry_points(child)
