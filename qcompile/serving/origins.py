"""Whose code a model runs. Only that of the libraries is known well enough to take shortcuts."""

import functools
import inspect
from typing import Any

from torch import nn

_LIBRARIES = ("torch", "transformers", "kernels", "peft", "qcompile")
_FIXED_ROTARY = ("default", "linear", "llama3", "proportional", "yarn")
"""The rotary embeddings whose frequencies are constants. A trial could disturb any other."""


def why_no_trial(model: nn.Module) -> str | None:
    """Why a few tokens cannot show how a model without hooks treats all others, if they cannot."""
    for kind in set(map(type, model.modules())):
        methods = [
            x for name, x in vars(kind).items() if inspect.isfunction(x) and name[:2] != "__"
        ]
        if not all(map(is_from_a_library, (kind, *methods))):
            return f"{kind.__name__} has custom code"
    for module in model.modules():
        name = type(module).__name__
        if module.training:
            return f"{name} is in training mode"
        if not all(map(is_from_a_library, filter(callable, vars(module).values()))):
            return f"{name} has custom code"
        rotary = getattr(module, "rope_type", "default")
        for scaling in rotary.values() if isinstance(rotary, dict) else [rotary]:
            if scaling not in _FIXED_ROTARY:
                return f'"{scaling}" rotary scaling may depend on the length'
    return None


def is_from_a_library(function: Any) -> bool:
    if inspect.isbuiltin(function):
        return True
    if isinstance(function, functools.partial):
        return is_from_a_library(function.func)
    # A wrapper takes the `__module__` of what it wraps, but not its globals.
    source = getattr(function, "__globals__", {}).get("__name__") or function.__module__ or ""
    inner = getattr(function, "__wrapped__", None)
    return source.partition(".")[0] in _LIBRARIES and (inner is None or is_from_a_library(inner))
