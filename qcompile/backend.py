"""The pipeline: canonicalize, select, fuse, lower, and bind constants on each call."""

import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.fx import GraphModule

from .binder import Binder
from .capture import as_written, capture, needs_gradients, why_not_rewritable
from .config import Config
from .passes.canonicalize import canonicalize
from .planning import Planner
from .records import Record
from .torch_internals import reset_with_dynamo, running_module


def compile_graph(
    module: GraphModule, inputs: list[Any], config: Config, model: Callable[[], nn.Module | None]
) -> Callable[..., Any]:
    """`model` gives the module that names are relative to, if there is one."""
    captured = capture(module, inputs)
    original = as_written(module)
    if (reason := why_not_rewritable(captured.graph)) is None:
        canonicalize(captured.graph)
    elif needs_gradients(captured.graph) and not getattr(model(), "training", True):
        _warn_of_gradients()
    return Binder(Planner(captured, config, reason), original, model)


@functools.cache
def _warn_of_gradients() -> None:
    warnings.warn(
        "qcompile leaves a call that needs gradients in float, even in eval mode. "
        "Call the model under torch.no_grad() or torch.inference_mode() to turn the speed on.",
        stacklevel=1,
    )


def set_log_level(config: Config) -> None:
    if config.log is not None:
        logger = logging.getLogger("qcompile")
        logger.setLevel(config.log.upper())
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())


class NamedBackend:
    """What `torch.compile(backend="qcompile")` finds."""

    __name__ = "qcompile"

    def __init__(self) -> None:
        self._environment: Config | None = None

    def __call__(
        self,
        module: GraphModule,
        inputs: list[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        """`mode` tunes Inductor, and has nothing to change here."""
        if self._environment is None:
            self._environment = Config()
            reset_with_dynamo(self)
        config = self._environment.with_options(**options or {})
        if config.disable:
            return as_written(module)
        set_log_level(config)
        return compile_graph(module, inputs, config, running_module)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        self._environment = None
        Record.forget_all()


class ModelBackend:
    """The backend of one model, whose graphs no other model shares."""

    __name__ = "qcompile"

    def __init__(self, model: nn.Module, config: Config) -> None:
        self._model = weakref.ref(model)
        self._config = config

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return compile_graph(module, inputs, self._config, self._model)

    def reset(self) -> None:
        Record.forget_all()


named_backend = NamedBackend()
