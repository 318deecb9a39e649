"""A checkpoint's files. They are only ever parsed, and each error names the file at fault."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .folder import CheckpointError, Snapshot

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OWN_WEIGHTS = "qcompile.safetensors"
"""Not a name that `from_pretrained` looks for, since it would misread rotated weights."""

# These may name a repository of kernels, which transformers would download and run.
_UNSAFE_SETTINGS = ("attn_implementation", "experts_implementation", "fusion_config")


def find_folder(folder_or_hub_id: str | Path, extras: Sequence[str] = ()) -> Path:
    if (folder := Path(folder_or_hub_id).expanduser()).is_dir():
        return folder
    name = str(folder_or_hub_id)
    if not isinstance(folder_or_hub_id, str) or folder.exists() or name[:1] in "./~":
        raise NotADirectoryError(f"{folder} is not a checkpoint's folder")
    patterns = ["*.json", "*.safetensors", *extras]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


def parse_json(text: str | bytes, source: Path) -> dict[str, Any]:
    def clean(entries: dict[str, Any]) -> Any:
        if entries.keys() == {"__float__"}:
            return float(entries["__float__"])
        return {k: v for k, v in entries.items() if not any(word in k for word in _UNSAFE_SETTINGS)}

    try:
        parsed = json.loads(text, object_hook=clean)
    except ValueError as error:
        raise CheckpointError(f"{source} is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{source} does not hold a JSON object")
    return parsed


def read_json(snapshot: Snapshot, name: str) -> dict[str, Any]:
    return parse_json(snapshot.path_to(name).read_bytes(), snapshot.folder / name)


def _weight_files(snapshot: Snapshot) -> list[str]:
    """Tools leave each other's files in place, so a folder may hold an older model as well."""
    models = {name: [name] for name in (OWN_WEIGHTS, WEIGHTS) if name in snapshot}
    if INDEX in snapshot:
        shards = sorted(set(map(str, read_json(snapshot, INDEX).get("weight_map", {}).values())))
        if not shards or any(Path(name).name != name for name in shards):
            raise CheckpointError(
                f"{snapshot.folder / INDEX} must list files of its own folder, got {shards}"
            )
        # `save_pretrained` deletes the shards of an earlier model, but not their index.
        if not models or any(name in snapshot and name not in models for name in shards):
            models[INDEX] = shards
    if OWN_WEIGHTS in models:
        models |= {name: [name] for name in snapshot.matching("pytorch_model*.bin")}
    if len(models) > 1:
        raise CheckpointError(
            f"{snapshot.folder} holds more than one model, in {' and '.join(models)}; "
            "remove the one that qcompile should not load"
        )
    if models:
        return next(iter(models.values()))
    if len(found := snapshot.matching("*.safetensors")) != 1:
        raise CheckpointError(f"{snapshot.folder} has no {WEIGHTS}; no other kind of file is read")
    return found


class Tensors:
    """Opens a file anew for each tensor, so that the pages read so far do not pile up."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.files: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        for file_name in _weight_files(snapshot):
            with self._open(file_name) as file:
                names = file.keys()
                self.metadata.update(file.metadata() or {})
            for name in names:
                if self.files.setdefault(name, file_name) != file_name:
                    self.fail(name, f"is in {file_name} too")
        self.unread = dict.fromkeys(self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def fail(self, name: str, cause: str) -> NoReturn:
        file_name = self.files.get(name) or next(iter(self.files.values()), "")
        raise CheckpointError(f"{self.snapshot.folder / file_name}: tensor {name} {cause}")

    def shape(self, name: str) -> list[int]:
        if name not in self:
            self.fail(name, "is missing")
        with self._open(self.files[name]) as file:
            return list(file.get_slice(name).get_shape())

    def read(
        self, name: str, shape: Sequence[int] | None = None, dtypes: Sequence[torch.dtype] = ()
    ) -> Tensor:
        """The result may keep its file mapped."""
        if (found := self.shape(name)) != list(found if shape is None else shape):
            self.fail(name, f"has shape {found}, but the config calls for {list(shape or ())}")
        with self._open(self.files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if dtypes and tensor.dtype not in dtypes:
            self.fail(name, f"is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        self.unread.pop(name, None)
        return tensor

    def _open(self, file_name: str) -> Any:
        try:
            return safe_open(self.snapshot.path_to(file_name), "pt")
        except (SafetensorError, OSError) as error:
            path = self.snapshot.folder / file_name
            raise CheckpointError(f"{path} is missing, truncated or damaged: {error}") from None
