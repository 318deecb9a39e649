"""A `torch.compile` backend that runs PyTorch models in int8, with no calibration."""

import importlib
from typing import TYPE_CHECKING, Any

from . import operators as operators
from . import outputs as outputs

if TYPE_CHECKING:
    from .auditing import audit as audit
    from .calibrating import calibrate as calibrate
    from .checkpoints.loading import load as load
    from .checkpoints.saving import save as save
    from .config import Config as Config
    from .constants.store import refresh as refresh
    from .explaining import explain as explain
    from .exporting import export as export
    from .in_place import compile as compile
    from .in_place import uncompile as uncompile
    from .kernels.interface import Kernel as Kernel
    from .kernels.registry import register_kernel as register_kernel
    from .report import Report as Report
    from .roofline import token_budget as token_budget
    from .serving.cache import KVCache as KVCache

# Loaded on first use: Dynamo, sympy and transformers take seconds to import.
_MODULES = {
    "Config": "config",
    "KVCache": "serving.cache",
    "Kernel": "kernels.interface",
    "Report": "report",
    "audit": "auditing",
    "calibrate": "calibrating",
    "compile": "in_place",
    "explain": "explaining",
    "export": "exporting",
    "load": "checkpoints.loading",
    "refresh": "constants.store",
    "register_kernel": "kernels.registry",
    "save": "checkpoints.saving",
    "token_budget": "roofline",
    "uncompile": "in_place",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
