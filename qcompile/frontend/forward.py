"""What `qcompile.compile` puts in the place of a module's `forward`."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..backend import ModelBackend
from ..config import Config
from ..torch_internals.dynamo import (
    forward_hooks,
    is_torchs_own,
    is_tracing,
    never_start_at,
    other_tracer,
)
from ..weights.notes import set_note
from .stand_in import StandIn, stand_in_of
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


class CompiledForward(StandIn):
    """Runs one module through Dynamo. `root` is the model that the user compiled."""

    __slots__ = (
        "_frame",
        "_hooks_at_limit",
        "_offloading",
        "_ran_in_float",
        "_root",
        "_trace",
        "config",
        "path",
    )

    def __init__(
        self, module: nn.Module, root: nn.Module | None, config: Config, path: str = ""
    ) -> None:
        super().__init__(module)
        self.config = config
        self.path = path
        """The module's name in `root`."""
        self._frame = _framed(module, path)
        self._root = weakref.ref(self._frame if root is None else root)
        self._trace: list[Traced] = []
        self._ran_in_float = False
        self._hooks_at_limit: tuple[int, ...] | None = None
        self._offloading: tuple[weakref.ref[Any], bool] | None = None

    @property
    def root(self) -> nn.Module:
        """A part that is copied alone, or outlives its model, keeps the name that `skip` knows."""
        root = self._root()
        return self._frame if root is None else root

    def for_copy(self, module: nn.Module) -> "CompiledForward":
        return type(self)(module, None, self.config, self.path)

    def remove(self) -> None:
        super().remove()
        self._trace = []

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [
            part
            for part in map(compiled_forward, self.module.modules())
            if part is not None and part is not self and part.root is self.root
        ]
        state = self.replaced, self.is_removed, parts
        return type(self), (self.module, None, self.config, self.path), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.replaced, self.is_removed, parts = state
        for part in parts:
            part._root = self._root

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.as_written(*args, **kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_removed or _suspended.get():
            return self.as_written(*args, **kwargs)
        if (tracer := other_tracer()) is not None:
            self.on_float_call(f"it ran under {tracer}")
        elif torch.is_grad_enabled() and self._is_training():
            self.on_float_call("the model is training; see quantize_training")
        elif "_hf_hook" in vars(self.module) and self._is_offloaded():
            self.on_float_call("accelerate offloads the weights")
            with suspended():
                return self.as_written(*args, **kwargs)
        else:
            return self.run(args, kwargs)
        return self.as_written(*args, **kwargs)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self.replaced:
            return self.replaced["forward"](*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._ran_in_float:
            self._ran_in_float = False
            set_note(self.root, "latest call", None)
        return self._traced()(args, kwargs)

    def may_trace(self) -> bool:
        return True

    def may_trace_after_break(self) -> bool:
        return True

    def steering(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.as_written(*args, **kwargs)

    def on_float_call(self, reason: str) -> None:
        set_note(self.root, "latest call", f"The latest call ran in float, because {reason}.")
        for forward in filter(None, (self, compiled_forward(self.root))):
            forward._ran_in_float = True

    def on_graph_break(self) -> None:
        """Between graphs Dynamo runs torch's own layers as written, so they get a way in."""
        for path, part in self.module.named_modules(prefix=self.path):
            if has_matrices(part) and not is_compiled(part) and is_torchs_own(part):
                CompiledForward(part, self.root, self.config, path).install(as_method=True)

    def on_graph_limit(self) -> None:
        self._hooks_at_limit = forward_hooks(self.module)
        text = (
            f"{type(self.module).__name__} runs in float for new kinds of call, because it has "
            "reached the limit of graphs. TORCH_LOGS=recompiles says what they differ in."
        )
        set_note(self.module, "graph limit", text)
        warnings.warn(f"qcompile: {text}", stacklevel=1)

    def _is_training(self) -> bool:
        """Then not even Dynamo runs, since models take other paths while it traces."""
        if not (self.root.training or self.module.training):
            return False
        trained = next((weight for weight in self.root.parameters() if weight.requires_grad), None)
        return (
            trained is not None
            and not self.config.for_device(trained.device.type).quantize_training
        )

    def _is_offloaded(self) -> bool:
        """Then each call loads new weights, and packing them costs more than it gains."""
        hook, answer = vars(self.module)["_hf_hook"], self._offloading
        if answer is None or answer[0]() is not hook:
            is_offloaded = any(weight.is_meta for weight in self.root.parameters())
            answer = self._offloading = weakref.ref(hook), is_offloaded
        return answer[1]

    def _traced(self) -> Traced:
        # Hooks that count or record can use up the graphs, which must not outlast them.
        if self._hooks_at_limit is not None and self._hooks_at_limit != forward_hooks(self.module):
            self._hooks_at_limit, self._trace = None, []
            set_note(self.module, "graph limit", None)
        if not (trace := self._trace):
            backend = ModelBackend(functools.partial(_root_of, weakref.ref(self)), self.config)
            # XLA compiles for each shape anyway, and some of its operators reject open sizes.
            dynamic = all(weight.device.type != "xla" for weight in self.module.parameters())
            # Of threads that get here together, the first to append wins.
            trace.append(Traced(self, backend, type(self.module).__name__, dynamic))
        return trace[0]


# After a graph break Dynamo may run `__call__` as Python, and must not trace what that leads to.
never_start_at(CompiledForward._call, nor_below=True)
never_start_at(is_tracing, nor_below=True)


def _root_of(reference: "weakref.ref[CompiledForward]") -> nn.Module | None:
    forward = reference()
    return None if forward is None else forward.root


def _framed(module: nn.Module, path: str) -> nn.Module:
    """A model that holds nothing but `module`, under the name `path`."""
    for name in reversed(path.split(".") if path else []):
        outer = nn.Module().eval()
        outer._modules[name] = module
        module = outer
    return module


def has_matrices(module: nn.Module) -> bool:
    """Whether calling it may multiply by a weight."""
    return not isinstance(module, nn.ModuleList | nn.Embedding) and any(
        parameter.dim() == 2 for parameter in module.parameters()
    )


def compiled_forward(module: object) -> CompiledForward | None:
    found = stand_in_of(module)
    return found if isinstance(found, CompiledForward) else None


def is_compiled(module: object) -> bool:
    return compiled_forward(module) is not None
