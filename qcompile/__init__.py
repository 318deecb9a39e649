"""A `torch.compile` backend that runs PyTorch models in int8, with no calibration."""

import importlib
from typing import TYPE_CHECKING, Any

from . import outputs as outputs
from .export import operators as operators
from .integrations.imports import import_after as _import_after

if TYPE_CHECKING:
    from .checkpoints.loading import load as load
    from .checkpoints.saving import save as save
    from .config import Config as Config
    from .export.exporting import export as export
    from .frontend.auditing import audit as audit
    from .frontend.calibrating import calibrate as calibrate
    from .frontend.in_place import compile as compile
    from .frontend.in_place import uncompile as uncompile
    from .integrations.quantizer import QuantizationConfig as QuantizationConfig
    from .kernels.interface import Kernel as Kernel
    from .kernels.registry import register_kernel as register_kernel
    from .kernels.roofline import token_budget as token_budget
    from .reports.explaining import explain as explain
    from .reports.report import Report as Report
    from .serving.cache import KVCache as KVCache
    from .weights.store import refresh as refresh

# Loaded on first use: Dynamo, sympy and transformers take seconds to import.
_MODULES = {
    "Config": "config",
    "KVCache": "serving.cache",
    "Kernel": "kernels.interface",
    "QuantizationConfig": "integrations.quantizer",
    "Report": "reports.report",
    "audit": "frontend.auditing",
    "calibrate": "frontend.calibrating",
    "compile": "frontend.in_place",
    "explain": "reports.explaining",
    "export": "export.exporting",
    "load": "checkpoints.loading",
    "refresh": "weights.store",
    "register_kernel": "kernels.registry",
    "save": "checkpoints.saving",
    "token_budget": "kernels.roofline",
    "uncompile": "frontend.in_place",
}
__all__ = list(_MODULES)
# The import above bound this name to the folder, and the public name is the function.
del globals()["export"]
_import_after("transformers.modeling_utils", f"{__name__}.integrations.quantizer")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
