"""Imports a plug-in as soon as its library is there, which `import qcompile` must not wait for."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(library: str, plug_in: str) -> None:
    """Both are names of modules."""
    if library in sys.modules:
        importlib.import_module(plug_in)
    else:
        sys.meta_path.insert(0, _Finder(library, plug_in))


class _Finder:
    """Finds nothing itself. It adds the plug-in to the loading of what the other finders find."""

    def __init__(self, library: str, plug_in: str) -> None:
        self.library, self.plug_in = library, plug_in

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self.library:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader, self.plug_in)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, plug_in: str) -> None:
        self._loader, self._plug_in = loader, plug_in

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        importlib.import_module(self._plug_in)
