"""A checkpoint's files. They are only ever parsed, and each error names the file at fault."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

OWN_WEIGHTS = "qcompile.safetensors"
"""Not a name that `from_pretrained` looks for, since it would misread rotated weights."""

# These may name a repository of kernels, which transformers would download and run.
_UNSAFE_SETTINGS = ("attn_implementation", "experts_implementation", "fusion_config")


class CheckpointError(ValueError):
    """A checkpoint is damaged, or in a format that qcompile does not read."""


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


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is missing, truncated or damaged: {error}") from None


def _weight_files(folder: Path) -> list[Path]:
    for name in (OWN_WEIGHTS, "model.safetensors"):
        if (folder / name).exists():
            return [folder / name]
    if (index := folder / "model.safetensors.index.json").exists():
        names = sorted(set(map(str, read_json(index).get("weight_map", {}).values())))
        if not names or any(Path(name).name != name for name in names):
            raise CheckpointError(f"{index} must list files of its own folder, got {names}")
        return [folder / name for name in names]
    if len(found := sorted(folder.glob("*.safetensors"))) != 1:
        raise CheckpointError(f"{folder} has no model.safetensors; no other kind of file is read")
    return found


class Tensors:
    """Opens a file anew for each tensor, so that the pages read so far do not pile up."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        self.metadata: dict[str, str] = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                self.files.update(dict.fromkeys(file.keys(), path))
                self.metadata.update(file.metadata() or {})
        self.unread = dict.fromkeys(self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def fail(self, name: str, cause: str) -> NoReturn:
        path = self.files.get(name) or next(iter(self.files.values()), self.folder)
        raise CheckpointError(f"{path}: tensor {name} {cause}")

    def shape(self, name: str) -> list[int]:
        if name not in self:
            self.fail(name, "is missing")
        with _open(self.files[name]) as file:
            return list(file.get_slice(name).get_shape())

    def read(
        self, name: str, shape: Sequence[int] | None = None, dtypes: Sequence[torch.dtype] = ()
    ) -> Tensor:
        """The result may keep its file mapped."""
        if (found := self.shape(name)) != list(found if shape is None else shape):
            self.fail(name, f"has shape {found}, but the config calls for {list(shape or ())}")
        with _open(self.files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if dtypes and tensor.dtype not in dtypes:
            self.fail(name, f"is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        self.unread.pop(name, None)
        return tensor
