"""What the modules of a model hold now that bears on how to run it: hooks and adapters."""

import functools
from typing import Any

from torch import nn

from ..torch_internals.modules import CHILDREN, HOOKS, global_hooks
from . import adapters
from .unchanged import Unchanged

_PART_OF_THE_MODEL = ("torch.nn.", "torch.distributed.", "transformers.")
"""Their hooks compute or gather weights, or collect the model's outputs, and stay in place."""


class Survey:
    """Of everything that a module's `forward` may call. It keeps no hook alive."""

    def __init__(self, module: nn.Module) -> None:
        self.is_current = Unchanged()
        self.hooks: set[int] = set()
        """The ids of all of them."""
        self.above_python: set[nn.Module] = set()
        """The modules that call a hook which must run as Python, or that lead to peft's wrapper."""
        self.hooked: set[nn.Module] = set()
        """Those that have such a hook themselves."""
        self.has_adapters = False
        self.parts: list[Any] | None = None
        """What runs as graphs below those, for whoever has worked that out."""
        self._seen: set[nn.Module] = set()
        self._is_all_hooked = self._has_python_hook(*global_hooks())
        self._visit(module)

    def _visit(self, module: nn.Module) -> None:
        self._seen.add(module)
        state = vars(module)
        self.is_current.note_entries(state, (CHILDREN, *HOOKS))
        if adapters.is_adapted(module):
            self.has_adapters = True
            self.is_current.include(adapters.update_twin(module))
        elif adapters.is_peft_wrapper(module):
            self.above_python.add(module)
        # A scripted module keeps its children elsewhere, and runs none of their hooks.
        if not isinstance(children := state[CHILDREN], dict):
            return
        self.is_current.note_dict(children)
        for child in filter(lambda x: x is not None, list(children.values())):
            if child not in self._seen:
                self._visit(child)
            tables = (vars(child)[table] for table in HOOKS)
            if self._has_python_hook(*tables) or self._is_all_hooked:
                self.hooked.add(child)
            if child in self.hooked or child in self.above_python:
                self.above_python.add(module)

    def _has_python_hook(self, *tables: dict[int, Any]) -> bool:
        hooks: dict[int, Any] = {}
        for table in tables:
            self.is_current.note_keys(table)
            hooks |= table
        self.hooks.update(hooks)
        return not all(map(_is_part_of_the_model, hooks.values()))


def _is_part_of_the_model(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).startswith(_PART_OF_THE_MODEL)
