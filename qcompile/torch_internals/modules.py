"""The tables in which a module keeps its parts and hooks, and the stack of function modes."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

CHILDREN, PARAMETERS = "_modules", "_parameters"
HOOKS = "_forward_pre_hooks", "_forward_hooks"
"""Each of these names a dict among a module's attributes. Hooks are keyed by an id of their own."""


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of the hooks that run around every module."""
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def innermost_mode() -> TorchFunctionMode | None:
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def outside_innermost_mode() -> contextlib.AbstractContextManager[object]:
    paused: contextlib.AbstractContextManager[object] = torch.overrides._pop_mode_temporarily()
    return paused
