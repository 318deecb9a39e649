"""Takes the place of one module's methods, in a way that other tools can wrap, copy and undo."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

from torch import nn

_UNDER_HOOK = "_old_forward"
"""Where accelerate keeps the `forward` that its hook calls, and that it puts back in the end."""
_WAYS_TO_COPY = {
    "__reduce_ex__": "_reduce_module",
    "_replicate_for_data_parallel": "_replicate_module",
}
"""These copy a module's attributes, which would leave the copy running the original's layers."""
_FUNCTION_ATTRIBUTES = "__name__", "__qualname__", "__code__", "__globals__", "__annotations__"


class LikeWrapped:
    """Looks like the method that it replaces to whoever inspects that."""

    # `functools.wraps` copies a `__dict__`, and with it whatever that keeps alive.
    __slots__ = ()
    __wrapped__: Any

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name in _FUNCTION_ATTRIBUTES:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


class _Override(LikeWrapped):
    """One method of a stand-in. Whoever still holds it after `remove` gets the original."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: "StandIn", name: str) -> None:
        self.owner, self.name = owner, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Override, (self.owner, self.name)

    @property
    def __wrapped__(self) -> Any:
        return self.owner._original(self.name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.owner.is_removed:
            return self.__wrapped__(*args, **kwargs)
        return getattr(self.owner, _WAYS_TO_COPY.get(self.name, self.name))(*args, **kwargs)


class StandIn(LikeWrapped):
    """Is called in place of a module's `forward`. A copy or a pickle gets one of its own."""

    __slots__ = ("__weakref__", "is_removed", "module", "replaced")

    overrides: ClassVar[tuple[str, ...]] = ()
    """The module's other methods that this object's methods of the same name stand in for."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: dict[str, Callable[..., Any]] = {}
        """The methods that were set on the instance itself."""
        self.is_removed = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def for_copy(self, module: nn.Module) -> "StandIn":
        """A new one, for a module that shares its parts with this one's."""
        raise NotImplementedError

    @property
    def __wrapped__(self) -> Any:
        return self._original("forward")

    def _original(self, name: str) -> Any:
        """The method that the module would have without this object."""
        if name in self.replaced:
            return self.replaced[name]
        kind = type(self.module)
        return inspect.getattr_static(kind, name).__get__(self.module, kind)

    def install(self, as_method: bool = False) -> None:
        """With `as_method`, like layers can share a graph, but `forward` hides its signature."""
        attributes = vars(self.module)
        ours: dict[str, Any] = {n: _Override(self, n) for n in (*self.overrides, *_WAYS_TO_COPY)}
        ours["forward"] = self.__call__ if as_method else self
        for name, method in ours.items():
            place = _UNDER_HOOK if name == "forward" and _UNDER_HOOK in attributes else name
            if place in attributes:
                self.replaced[name] = attributes[place]
            attributes[place] = method

    def remove(self) -> None:
        """What others have wrapped around this object stays, and calls the original."""
        self.is_removed = True
        self._withdraw_from(self.module)
        for wrapper in vars(self.module).values():
            may_wrap = isinstance(wrapper, FunctionType | functools.partial)
            if may_wrap and (name := self._name_of(vars(wrapper).get("__wrapped__"))):
                vars(wrapper)["__wrapped__"] = self._original(name)

    def _name_of(self, value: object) -> str | None:
        """The method that a value stands in for, if it is this object's."""
        if isinstance(value, _Override):
            return value.name if value.owner is self else None
        is_forward = value is self or (inspect.ismethod(value) and value.__self__ is self)
        return "forward" if is_forward else None

    def _withdraw_from(self, module: nn.Module) -> None:
        attributes = vars(module)
        for place, value in list(attributes.items()):
            if (name := self._name_of(value)) == place and name not in self.replaced:
                del attributes[place]
            elif name is not None:
                attributes[place] = self._original(name)

    def _reduce_module(self, protocol: int) -> Any:
        create, arguments, *rest = self._original("__reduce_ex__")(protocol)
        if not rest or rest[0] is None:
            return create, arguments, *rest
        return _create_copy, (create, arguments), *rest

    def _replicate_module(self) -> nn.Module:
        """`nn.DataParallel` makes new replicas for each call, so they run as written."""
        replica: nn.Module = self._original("_replicate_for_data_parallel")()
        self._withdraw_from(replica)
        return replica


def stand_in_of(module: object) -> StandIn | None:
    """Found by a method that nobody else wraps, as they may `forward`."""
    override = getattr(module, "__dict__", {}).get("__reduce_ex__")
    return override.owner if isinstance(override, _Override) else None


def state_as_written(module: nn.Module) -> dict[str, Any]:
    """A copy of its attributes, as they would be without a stand-in."""
    bare = object.__new__(type(module))
    vars(bare).update(vars(module))
    if (stand_in := stand_in_of(module)) is not None:
        stand_in._withdraw_from(bare)
    return vars(bare)


def _create_copy(create: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    module = create(*arguments)
    vars(module)["__setstate__"] = functools.partial(_finish_copy, module)
    return module


def _finish_copy(module: nn.Module, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    # Only a shallow copy still has the original's.
    if (shared := stand_in_of(module)) is not None and shared.module is not module:
        shared._withdraw_from(module)
        shared.for_copy(module).install()
