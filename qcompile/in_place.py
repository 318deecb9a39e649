"""`qcompile.compile`: compiles a model where it stands, so that every way of calling it gains."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .backend import ModelBackend, set_log_level
from .config import Config
from .kernels.registry import all_kernels
from .kernels.selection import check_kernel_names
from .records import Record
from .torch_internals import forward_hooks, hooks_ever_added, unwrap
from .tracing import Traced

Model = TypeVar("Model", bound=nn.Module)


class CompiledForward:
    """Stands in for one module's `forward`. A copy or a pickle gets one for its own module."""

    def __init__(
        self,
        module: nn.Module,
        root: nn.Module,
        config: Config,
        replaced: Callable[..., Any] | None = None,
    ) -> None:
        self.module = module
        self.root = root
        self.config = config
        self.replaced = replaced
        """A `forward` that was set on the instance, as accelerate's hooks do."""
        self._by_hooks: dict[tuple[int, ...], Traced] = {}
        self._current: tuple[int, Traced] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.root, self.config, self.replaced)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_training():
            return self.as_written(*args, **kwargs)
        return self.run(args, kwargs)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._traced()(self.as_written, args, kwargs)

    def _is_training(self) -> bool:
        """Then not even Dynamo runs, since models take other paths while it traces."""
        training = torch.is_grad_enabled() and (self.root.training or self.module.training)
        return training and any(parameter.requires_grad for parameter in self.root.parameters())

    def _traced(self) -> Traced:
        """Dynamo does not guard against new hooks, so each set of them gets its own graphs."""
        current, added = self._current, hooks_ever_added()
        if current is None or current[0] != added:
            hooks = forward_hooks(self.module)
            if hooks not in self._by_hooks:
                backend = ModelBackend(self.root, self.config)
                self._by_hooks.setdefault(hooks, Traced(backend, type(self.module).__name__))
            current = self._current = added, self._by_hooks[hooks]
        return current[1]


def compile(model: Model, **options: Any) -> Model:
    """Makes `model` run on qcompile's kernels, in place, and returns it.

    Compiling again replaces the options. docs/options.md lists them.
    """
    module = _module_of(model)
    config = Config(**options)
    check_kernel_names(config, all_kernels())
    uncompile(module)
    if not config.disable:
        set_log_level(config)
        for part in dict.fromkeys(_entry_points(module)):
            vars(part)["forward"] = CompiledForward(part, module, config, vars(part).get("forward"))
    return model


def uncompile(model: Model) -> Model:
    """Undoes `qcompile.compile`, frees the packed weights, and returns the model."""
    module = _module_of(model)
    if any(map(is_compiled, module.modules())):
        Record.forget(module)
    for part in filter(is_compiled, module.modules()):
        if (replaced := vars(part).pop("forward").replaced) is not None:
            vars(part)["forward"] = replaced
    return model


def is_compiled(module: object) -> bool:
    return isinstance(getattr(module, "__dict__", {}).get("forward"), CompiledForward)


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
    for child in module.children():
        has_matrix = any(parameter.dim() == 2 for parameter in child.parameters())
        if has_matrix and not isinstance(child, nn.ModuleList | nn.Embedding):
            yield from _entry_points(child)
