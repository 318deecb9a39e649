"""What peft may do to packed layers, whose weights it would take for float matrices."""

import functools
from typing import Any

from torch import nn

from ..weights.layers import QuantizedEmbedding, is_packed
from .unpacking import unpack_layer

_MERGES = ("merge", "merge_adapter", "merge_and_unload")


def on_new_submodule(owner: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    """Runs when any module gets a submodule. One that it returns is used instead."""
    is_peft = any(base.__module__.startswith("peft.") for base in type(owner).__mro__)
    if not is_peft or child is None or not any(map(is_packed, child.modules())):
        return None
    # peft trains a copy of what `modules_to_save` names, and reads an embedding's table directly.
    if name == "original_module" or isinstance(child, QuantizedEmbedding):
        return _in_float(child)
    merges = [method for method in _MERGES if hasattr(type(owner), method)]
    vars(owner).update({method: functools.partial(_merge, owner, method) for method in merges})
    return None


def _in_float(module: nn.Module) -> nn.Module:
    holder = nn.Sequential(module)
    for part in list(module.modules()):
        unpack_layer(holder, part)
    return holder[0]


def _merge(owner: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    for path, module in owner.named_modules():
        if is_packed(module) and path.rpartition(".")[2] == "base_layer":
            raise ValueError(
                f"cannot merge an adapter into {path}: qcompile.load holds it quantized, and "
                "rounding the sum would erase most of the adapter. Keep the adapter as it is, or "
                "merge it into the float model and then call qcompile.compile or qcompile.save"
            )
    return getattr(type(owner), name)(owner, *args, **kwargs)
