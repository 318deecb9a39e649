"""Opens a folder of safetensors. What would be refused is refused before its weights download."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from . import own
from .architecture import config_class_for
from .checkpoint import Checkpoint, checkpoint_of, foreign_reader
from .files import (
    CONFIG,
    GENERATION_CONFIG,
    OWN_WEIGHTS,
    files_of,
    index_of,
    own_weights,
    read_json,
    usual_names,
    weight_files,
)
from .folder import Snapshot
from .foreign import READERS
from .hub import Source
from .settings import take_settings
from .tensors import SafeTensors

_SETTINGS_FILES = {r.settings_file: method for method, r in READERS.items() if r.settings_file}


class Opened(NamedTuple):
    checkpoint: Checkpoint
    entries: dict[str, Any]
    """Of the model's config, without those on quantization."""
    generation: dict[str, Any] | None
    source: Path
    """The file that the entries are from."""


def open_folder(source: Source, variant: str | None, closing: contextlib.ExitStack) -> Opened:
    folder = source.fetch([]) if source.is_local else _download(source, variant)
    snapshot = closing.enter_context(Snapshot(folder))
    entries = read_json(snapshot, CONFIG) if CONFIG in snapshot else {}
    settings, stated_in = _settings(snapshot, entries)
    files = weight_files(snapshot, own_weights(settings), variant)
    tensors = SafeTensors({folder / name: snapshot.path_to(name) for name in files}, closing)
    checkpoint = checkpoint_of(tensors, settings, stated_in, is_strict=True)
    generation = read_json(snapshot, GENERATION_CONFIG) if GENERATION_CONFIG in snapshot else None
    # People edit the config files, so the copies in the metadata serve only a file on its own.
    if CONFIG in snapshot or not isinstance(reader := checkpoint.reader, own.Own):
        return Opened(
            checkpoint, entries or read_json(snapshot, CONFIG), generation, folder / CONFIG
        )
    entries = reader.settings["config"]
    take_settings(entries)
    return Opened(
        checkpoint, entries, generation or reader.settings["generation_config"], reader.source
    )


def _settings(snapshot: Snapshot, entries: dict[str, Any]) -> tuple[Any, Path]:
    """Takes them from the entries, or from the file of an older tool. Also says from which."""
    settings, source = take_settings(entries), snapshot.folder / CONFIG
    for name, method in _SETTINGS_FILES.items():
        if name in snapshot and isinstance(settings or {}, dict):
            source = source if settings else snapshot.folder / name
            settings = {"quant_method": method} | read_json(snapshot, name) | (settings or {})
    return settings, source


def _download(source: Source, variant: str | None) -> Path:
    single, index = usual_names(variant)
    indices = index_of(OWN_WEIGHTS), index
    folder = source.fetch([CONFIG, GENERATION_CONFIG, *_SETTINGS_FILES, *indices])
    with Snapshot(folder) as snapshot:
        entries = read_json(snapshot, CONFIG)
        config_class_for(entries, folder / CONFIG)
        settings, stated_in = _settings(snapshot, entries)
        foreign_reader(settings, stated_in)
        own = own_weights(settings)
        listed = next((name for name in (own, index) if name in indices and name in snapshot), None)
        names = [own, single] if listed is None else files_of(snapshot, listed)
    if not any((source.fetch(names) / name).exists() for name in names[:2]):
        # Older tools gave a model's one file a name of their own, and an index may be stale.
        others = source.listing("*.safetensors")
        source.fetch(others if len(others) == 1 else [own, single])
    return folder
