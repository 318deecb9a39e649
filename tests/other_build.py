"""A pytest plugin that loads the native module from $NATIVE_BUILD in place of the usual."""

import importlib.util
import os
import sys
from pathlib import Path

import torch  # noqa: F401  (The module must find torch's OpenMP library loaded.)

(path,) = Path(os.environ["NATIVE_BUILD"]).glob("_native*.so")
spec = importlib.util.spec_from_file_location("qcompile.kernels.cpu._native", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
