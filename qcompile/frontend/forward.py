"""What `qcompile.compile` puts in the place of a module's `forward`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import nn

from ..backend import ModelBackend
from ..config import Config
from ..torch_internals.dynamo import forward_hooks, hooks_ever_added, is_tracing
from .tracing import Traced

_suspended: ContextVar[bool] = ContextVar("suspended", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Compiled modules run as written, on this thread alone."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


class CompiledForward:
    """Stands in for one module's `forward`. A copy or a pickle gets one for its own module."""

    overrides: ClassVar[tuple[str, ...]] = ()
    """The module's other methods that this object's methods of the same name stand in for."""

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

    def install(self) -> None:
        vars(self.module).update({name: getattr(self, name) for name in self.overrides})
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        for name in (*self.overrides, "forward"):
            del vars(self.module)[name]
        if self.replaced is not None:
            vars(self.module)["forward"] = self.replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.root, self.config, self.replaced)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or _suspended.get() or self._is_training():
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
        if not training:
            return False
        trained = next((weight for weight in self.root.parameters() if weight.requires_grad), None)
        return (
            trained is not None
            and not self.config.for_device(trained.device.type).quantize_training
        )

    def _traced(self) -> Traced:
        """Dynamo does not guard against new hooks, so each set of them gets its own graphs."""
        current, added = self._current, hooks_ever_added()
        if current is None or current[0] != added:
            hooks = forward_hooks(self.module)
            if hooks not in self._by_hooks:
                backend = ModelBackend(self.root, self.config)
                # XLA compiles for each shape anyway, and some of its operators reject open sizes.
                dynamic = all(weight.device.type != "xla" for weight in self.module.parameters())
                traced = Traced(backend, type(self.module).__name__, dynamic)
                self._by_hooks.setdefault(hooks, traced)
            current = self._current = added, self._by_hooks[hooks]
        return current[1]


def is_compiled(module: object) -> bool:
    return isinstance(getattr(module, "__dict__", {}).get("forward"), CompiledForward)
