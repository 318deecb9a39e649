"""An open checkpoint: its tensors, and the reader of those that are quantized."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..config import Config
from . import own
from .files import CONFIG
from .folder import CheckpointError, has_unfinished_save
from .foreign import READERS
from .reader import Reader
from .settings import METHOD
from .tensors import InMemory, SafeTensors, Tensors


class Checkpoint(NamedTuple):
    tensors: Tensors
    reader: Reader | None
    """None for a float checkpoint."""
    is_strict: bool
    """Whether a tensor that is missing or has no place is an error, or transformers' to report."""
    conversions: Callable[[Any], Any] | None = None
    """Makes a model's `Conversions`, where they are not those of its safetensors."""

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """A saved model keeps its options, and what another tool left in float stays in float."""
        defaults = {} if self.reader is None else self.reader.default_options
        environment = Config()
        fields = dataclasses.fields(Config)
        unset = {f.name for f in fields if getattr(environment, f.name) == f.default}
        return {name: value for name, value in defaults.items() if name in unset} | given


def foreign_reader(settings: Any, source: Path) -> Reader | None:
    """Refuses settings that no reader takes. The result has no tensors yet."""
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise CheckpointError(f"{source}: quantization_config must be an object, got {settings!r}")
    stated = settings.get("quant_method") or (
        "bitsandbytes" if "load_in_4bit" in settings else None
    )
    method = str(getattr(stated, "value", stated)).strip().lower().replace("_", "-")
    if method == METHOD:
        return None
    if method not in READERS:
        raise CheckpointError(
            f"{source}: quant_method={method!r} is not supported; qcompile reads {list(READERS)}"
        )
    return READERS[method](settings, source)


def checkpoint_of(tensors: Tensors, settings: Any, source: Path, is_strict: bool) -> Checkpoint:
    """A quantized one is always strict, since a tensor that is left over may change its meaning."""
    reader = own.reader_of(tensors, settings) or foreign_reader(settings, source)
    return Checkpoint(tensors, reader and reader.on(tensors), is_strict or reader is not None)


@contextlib.contextmanager
def opened(
    state: Checkpoint | Mapping[str, Any] | None, files: Sequence[str] | None, settings: Any
) -> Iterator[Checkpoint]:
    """From what `from_pretrained` has. `qcompile.load` gives it a checkpoint as its state dict."""
    if isinstance(state, Checkpoint):
        yield state
        return
    paths = [Path(file) for file in files or ()]
    source = paths[0].with_name(CONFIG) if paths else Path("state_dict")
    if paths and has_unfinished_save(source.parent):
        raise CheckpointError(
            f"a save into {source.parent} has not finished; qcompile.load reads it all the same"
        )
    with contextlib.ExitStack() as closing:
        tensors: Tensors
        if state is not None:
            tensors = InMemory(state, source)
        elif paths[0].suffix == ".safetensors":
            tensors = SafeTensors({path: path for path in paths}, closing)
        else:
            tensors = InMemory(
                {k: x for path in paths for k, x in _unpickle(path).items()}, paths[0]
            )
        yield checkpoint_of(tensors, settings, source, is_strict=False)


def _unpickle(path: Path) -> Any:
    """Only torch's zip files can be mapped."""
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
