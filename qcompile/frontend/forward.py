"""What `qcompile.compile` puts in the place of a module's `forward`."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from ..backend import FindModel, ModelBackend
from ..config import Config
from ..torch_internals.dynamo import (
    is_torchs_own,
    is_tracing,
    never_start_at,
    other_tracer,
    stance,
)
from ..torch_internals.steering import steered_by
from ..weights.notes import set_note
from .adapters import is_in_adapter, remove_twin
from .allowance import Call
from .choosing import CallGuide, Chooser
from .parts import Caller, LayerCaller, NeedsWholeCache, Parts, has_part, in_parts
from .stand_in import StandIn, stand_in_of
from .tracing import Traced
from .untraced import LayerGraphs, QuantizedProducts, not_quantizing

_suspended: ContextVar[bool] = ContextVar("suspended", default=False)
_running: ContextVar[Call] = ContextVar("running")


class _GoesInParts(Exception):
    """The first frame's trace has shown that, before any of the call has run."""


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
        "_has_note",
        "_layer_graphs",
        "_offloading",
        "_parts",
        "_root",
        "_trace",
        "chooser",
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
        self._has_note = False
        self._drop_graphs()
        self._offloading: tuple[weakref.ref[Any], bool] | None = None

    def _drop_graphs(self) -> None:
        self._trace: list[Traced] = []
        self.chooser: Chooser | None = None
        self._parts = Parts(self._new_caller)
        self._layer_graphs = LayerGraphs(ModelBackend(root := self._find_root(), self.config), root)

    @property
    def root(self) -> nn.Module:
        """A part that is copied alone, or outlives its model, keeps the name that `skip` knows."""
        root = self._root()
        return self._frame if root is None else root

    def for_copy(self, module: nn.Module) -> "CompiledForward":
        return type(self)(module, None, self.config, self.path)

    def remove(self) -> None:
        super().remove()
        self._drop_graphs()
        for part in self.module.modules():
            remove_twin(part)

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
            return self.in_float("accelerate offloads the weights", args, kwargs)
        else:
            return self.run(args, kwargs)
        return self.as_written(*args, **kwargs)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self.replaced:
            return self.replaced["forward"](*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, chooser = _running.get(None), self._chooser()
        if self._has_note and (outer is None or self.module is self.root):
            self._has_note = False
            set_note(self.root, "latest call", None)
        token = _running.set(Call(args, kwargs, chooser.allowance, outer))
        try:
            with not_quantizing():
                if not chooser.needs_python():
                    with contextlib.suppress(_GoesInParts):
                        return self._traced()(args, kwargs)
                return self.untraced(args, kwargs)
        finally:
            _running.reset(token)

    def may_trace(self) -> bool:
        return self._chooser().may_trace(_running.get())

    def may_trace_after_break(self) -> bool:
        return self._chooser().may_trace_after_break(_running.get())

    def steering(self) -> contextlib.AbstractContextManager[object]:
        is_of_layers = isinstance(self.module, LayerCaller)
        return steered_by(CallGuide(_running.get()), LayerCaller.OPEN_INTEGERS * is_of_layers)

    def untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            reason = "it may need gradients; torch.no_grad() turns the speed on"
            return self.in_float(reason, args, kwargs)
        if stance() == "force_eager":
            return self.in_float("torch's stance was force_eager", args, kwargs)
        return self._as_python(args, kwargs)

    def in_float(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.on_float_call(reason)
        with suspended():
            return self.as_written(*args, **kwargs)

    def _as_python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, chooser, home = _running.get(), self._chooser(), compiled_forward(self.root) or self
        parts = chooser.parts(call, home._parts)
        is_chain = bool(parts) and parts[0].module is self.module
        forward = parts[0] if is_chain else self.as_written
        if call.is_refused:
            self._note_call("with only its linear layers quantized, as no graph serves all sizes")
        elif chooser.survey().hooked:
            self._note_call("its hooks as Python, and the parts between them as graphs")
        with in_parts(parts), QuantizedProducts(home._layer_graphs):
            return forward(*args, **kwargs)

    def on_float_call(self, reason: str) -> None:
        self._note_call(f"in float, because {reason}")

    def _note_call(self, how: str) -> None:
        set_note(self.root, "latest call", f"The latest call ran {how}.")
        for forward in filter(None, (self, compiled_forward(self.root))):
            forward._has_note = True

    def on_graph_break(self) -> None:
        """Between graphs Dynamo runs torch's own layers as written, so they get a way in."""
        call, chooser = _running.get(), self._chooser()
        if isinstance(self.module, LayerCaller):
            raise NeedsWholeCache
        if chooser.goes_in_parts(call, is_first_frame=True):
            raise _GoesInParts
        chooser.surveys_each_call = True
        inside = set(chooser.subject(call).modules())
        for path, part in self.root.named_modules():
            is_bare = part in inside and not (is_compiled(part) or has_part(part))
            if is_bare and has_matrices(part) and is_torchs_own(part) and not is_in_adapter(path):
                CompiledForward(part, self.root, self.config, path).install(as_method=True)

    def on_graph_limit(self) -> None:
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

    def _chooser(self) -> Chooser:
        if (chooser := self.chooser) is not None and chooser.has_lost_a_traced_hook():
            self._drop_graphs()
            set_note(self.module, "graph limit", None)
        if (chooser := self.chooser) is None:
            chooser = self.chooser = Chooser(self.module, self.root, self.config)
        return chooser

    def _new_caller(self, caller: Caller) -> "CompiledForward":
        return CompiledForward(caller, self.root, self.config)

    def _find_root(self) -> FindModel:
        return functools.partial(_root_of, weakref.ref(self))

    def _traced(self) -> Traced:
        if not (trace := self._trace):
            label, dynamic = type(self.module).__name__, self._chooser().sizes_are_open
            # Of threads that get here together, the first to append wins.
            trace.append(Traced(self, _Backend(self._find_root(), self.config), label, dynamic))
        return trace[0]


class _Backend(ModelBackend):
    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled, call = super().__call__(module, inputs), _running.get()
        call.allowance.note_graph(call, module, inputs)
        return compiled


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
