"""Gives graphs of their own to the parts of a module that runs as Python."""

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn

from ..torch_internals.dynamo import is_tracing
from .adapters import is_adapted
from .stand_in import LikeWrapped, stand_in_of, state_as_written
from .survey import Survey

_STATELESS = (Tensor, tuple, int, float, str, type(None))
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)

_LOCK = threading.Lock()
_borrowers: collections.Counter[nn.Module] = collections.Counter()
"""How many calls under way have given each module a `forward`."""


class Caller(nn.Module):
    """Takes the module to run as an argument, so that like modules can share a graph."""

    def forward(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(part).forward(part, *args, **kwargs)


class LayerCaller(Caller):
    """For parts that get a view of their layer of the cache, and so differ only in its index."""

    OPEN_INTEGERS = r".*\.layer_idx$"


class NeedsWholeCache(Exception):
    """A trace with such a view has met a graph break, before any of the call has run."""


class Parts:
    """Of one model."""

    def __init__(self, compile_caller: Callable[[Caller], Callable[..., Any]]) -> None:
        self._compile_caller = compile_caller
        self._shared: dict[Hashable, Callable[..., Any]] = {}
        self._own: MutableMapping[nn.Module, Callable[..., Any]] = weakref.WeakKeyDictionary()
        self._need_whole_cache: set[Hashable] = set()

    def call(self, part: "Part", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stateful = [x for x in (*args, *kwargs.values()) if not isinstance(x, _STATELESS)]
        if not stateful:
            return self._caller(self._shared, part.kind, Caller)(part.module, *args, **kwargs)
        cache, *others = stateful
        may_share = not others and part.kind not in self._need_whole_cache
        if may_share and (view := _layer_view(cache, part.layer_idx)) is not None:
            caller = self._caller(self._shared, (part.kind, LayerCaller), LayerCaller)
            named = {name: view if x is cache else x for name, x in kwargs.items()}
            try:
                positional = (view if x is cache else x for x in args)
                return view.finish(caller(part.module, *positional, **named))
            except NeedsWholeCache:
                self._need_whole_cache.add(part.kind)
        return self._caller(self._own, part.module, Caller)(part.module, *args, **kwargs)

    def _caller(self, callers: Any, key: Hashable, kind: type[Caller]) -> Any:
        return callers.get(key) or callers.setdefault(key, self._compile_caller(kind().eval()))

    def below(self, module: nn.Module, survey: Survey) -> list["Part"]:
        """The largest that call no hook. A `Chain` for the module itself comes first."""
        found: list[Part] = []
        children = list(module.children())
        is_sequence = type(module).forward is nn.Sequential.forward and not _is_patched(module)
        if is_sequence and module in survey.above_python:
            found.append(chain := Chain(module, self, survey))
            children = [link for link in chain.links if isinstance(link, nn.Module)]
        for child in children:
            # A compiled module sees to its own parts.
            if stand_in_of(child) is not None or is_plain_layer(child):
                continue
            is_python = child in survey.above_python or _is_patched(child) or is_adapted(child)
            if is_python or isinstance(child, _CONTAINERS):
                found += self.below(child, survey)
            elif _has_weights(child):
                found.append(Part(child, self))
        return found


def _layer_view(cache: object, index: int | None) -> Any:
    # Importing it would import transformers.
    if index is None or type(cache).__module__ != "qcompile.serving.cache":
        return None
    from ..serving.cache import KVCache
    from ..serving.layer_view import LayerView

    return LayerView.of(cache, index) if type(cache) is KVCache else None


def _is_patched(module: nn.Module) -> bool:
    """Whether somebody else has set its `forward`."""
    return not isinstance(state_as_written(module).get("forward"), Part | None)


def _has_weights(module: nn.Module) -> bool:
    return any(weight.dim() > 1 for weight in module.parameters())


def wraps_a_stack(module: nn.Module) -> bool:
    """Whether it leaves a list of blocks to a compiled part, as a model does to its encoder."""
    compiled = (child for child in module.children() if stand_in_of(child) is not None)
    return any(isinstance(x, nn.ModuleList) for child in compiled for x in child.modules())


def is_plain_layer(module: nn.Module) -> bool:
    """A graph would gain nothing over the layer's own `forward` under `QuantizedProducts`."""
    return type(module).forward in (nn.Linear.forward, nn.Embedding.forward)


class Part(LikeWrapped):
    """Is a module's `forward` only during a call, since the whole model's graphs would notice."""

    __slots__ = ("_parts", "kind", "layer_idx", "module")

    def __init__(self, module: nn.Module, parts: Parts) -> None:
        self.module, self._parts = module, parts
        self.kind: Any = type(module), tuple(weight.shape for weight in module.parameters())
        indices = (vars(inner).get("layer_idx") for inner in module.modules())
        self.layer_idx = next((index for index in indices if type(index) is int), None)
        """Where transformers keeps its place in a cache. A graph checks that it is."""

    @property
    def __wrapped__(self) -> Any:
        return type(self.module).forward.__get__(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, "forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return type(self.module).forward(self.module, *args, **kwargs)
        return self._parts.call(self, args, kwargs)


class Chain(Part):
    """An `nn.Sequential`, in which each run of layers between two hooks is one part."""

    __slots__ = ("links",)

    def __init__(self, module: Any, parts: Parts, survey: Survey) -> None:
        super().__init__(module, parts)
        self.links: list[Callable[..., Any]] = []
        in_python = survey.hooked | survey.above_python
        for is_python, layers in itertools.groupby(module, in_python.__contains__):
            run = nn.Sequential(*layers)
            is_part = not is_python and len(run) > 1 and _has_weights(run)
            self.links += [Part(run, parts)] if is_part else run

    def __call__(self, input: Any) -> Any:
        for link in self.links:
            input = link(input)
        return input


@contextlib.contextmanager
def in_parts(parts: list[Part]) -> Iterator[None]:
    with _LOCK:
        for part in parts:
            vars(part.module).setdefault("forward", part)
            _borrowers[part.module] += 1
    try:
        yield
    finally:
        with _LOCK:
            for part in parts:
                _borrowers[part.module] -= 1
                if not _borrowers[part.module]:
                    del _borrowers[part.module]
                    if has_part(part.module):
                        del vars(part.module)["forward"]


def has_part(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Part)


def is_in_parts(module: nn.Module) -> bool:
    """Whether another thread runs it so now."""
    return bool(_borrowers) and any(part in _borrowers for part in list(module.modules())[1:])
