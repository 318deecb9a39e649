"""Which tensors a call writes to, by the schemas of the operators that it comes down to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class WriteLog(TorchDispatchMode):
    """Notes the storages that operators write to, and any operator that reshapes in place."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: set[object] = set()
        self.reshaped: dict[object, str] = {}
        """By storage, the name of the operator."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view in func.tags and func is not torch.ops.aten.lift_fresh.default:
            self.reshaped[args[0].untyped_storage()] = func.overloadpacket.__name__
            return args[0]
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        # Unlike the bare schema, this knows that a batch norm writes its statistics in training.
        schema = torch._C._SchemaInfo(func._schema)
        schema.add_argument_values({name: x for name, x in given.items() if isinstance(x, bool)})
        for name, value in given.items():
            tensors = [x for x in tree_leaves(value) if isinstance(x, Tensor)]
            if tensors and schema.is_mutable(name):
                self.storages.update(x.untyped_storage() for x in tensors)
        # Without a result, running it would add nothing for the rest of the call to go on with.
        return func(*args, **kwargs or {}) if func._schema.returns else None


def declares_a_write(target: Callable[..., Any] | str) -> bool:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(declares_a_write(getattr(target, name)) for name in target.overloads())
    return bool(getattr(getattr(target, "_schema", None), "is_mutable", False))


@contextlib.contextmanager
def replaying(example: Any) -> Iterator[None]:
    """Lets calls run again on a graph's fake tensors, of which `example` is one."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = example.fake_mode
    sizes = mode.shape_env
    new_sizes = contextlib.nullcontext() if sizes is None else sizes.ignore_fresh_unbacked_symbols()
    with mode, new_sizes, enable_python_dispatcher():
        yield
