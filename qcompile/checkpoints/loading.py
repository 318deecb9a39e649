"""`qcompile.load`: a compiled transformers model that holds packed weights and no float ones."""

import dataclasses
import glob
from pathlib import Path
from typing import Any

import torch

from ..config import Config
from ..frontend.in_place import compile
from ..kernels.interface import FLOATS
from . import own
from .building import Builder
from .description import describe
from .files import Tensors, find_folder
from .folder import Snapshot
from .guards import guard
from .reader import Reader


def load(folder_or_hub_id: str | Path, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Reads a quantized checkpoint as it is, or quantizes a float one layer by layer.

    `dtype` is that of the activations and the other weights. It defaults to the checkpoint's.
    """
    Config(**options)
    with Snapshot(find_folder(folder_or_hub_id)) as snapshot:
        tensors = Tensors(snapshot)
        description = describe(tensors)
        options = _with_defaults(options, description.reader)
        dtype = dtype or description.architecture.config.dtype or torch.float32
        if dtype not in FLOATS:
            raise ValueError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
        config = Config(**options)
        model, dequantized = Builder(tensors, description, config, dtype).build()
    model.name_or_path = model.config.name_or_path = str(folder_or_hub_id)
    if dequantized and config.weight_dtype != "float":
        options["skip"] = tuple(dict.fromkeys([*config.skip, *map(glob.escape, dequantized)]))
    guard(model)
    return compile(model, **options)


def _with_defaults(options: dict[str, Any], reader: Reader | None) -> dict[str, Any]:
    """A saved model keeps its options, and what another tool left in float stays in float."""
    if reader is None:
        return options
    defaults = (
        reader.settings["options"] if isinstance(reader, own.Own) else {"weight_dtype": "float"}
    )
    environment = Config()
    unset = {
        f.name for f in dataclasses.fields(Config) if getattr(environment, f.name) == f.default
    }
    return {n: v for n, v in defaults.items() if n in unset and n in own.SAVED_OPTIONS} | options
