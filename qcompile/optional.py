"""Libraries that only some features need."""

import importlib.util


def require(library: str, feature: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ImportError(f"{feature} needs {library}: pip install {library}")
