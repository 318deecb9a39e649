"""A checkpoint's tensors, read one at a time. Each error names the file and the tensor."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .folder import CheckpointError

_LARGEST_HEADER = 100_000_000
"""safetensors' own limit."""


class Tensors:
    """A subclass gives `_shape` and `_load`."""

    def __init__(self, files: dict[str, Path]) -> None:
        self.files = files
        """By a tensor's name."""
        self.unread = dict.fromkeys(files)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def fail(self, name: str, cause: str) -> NoReturn:
        file = self.files.get(name) or next(iter(self.files.values()), "the checkpoint")
        raise CheckpointError(f"{file}: tensor {name} {cause}")

    def shape(self, name: str) -> list[int]:
        if name not in self:
            self.fail(name, "is missing")
        return self._shape(name)

    def is_fp8(self, name: str) -> bool:
        return False

    def read(
        self, name: str, shape: Sequence[int] | None = None, dtypes: Sequence[torch.dtype] = ()
    ) -> Tensor:
        if (found := self.shape(name)) != list(found if shape is None else shape):
            self.fail(name, f"has shape {found}, but the config calls for {list(shape or ())}")
        tensor = self._load(name, None)
        if dtypes and tensor.dtype not in dtypes:
            self.fail(name, f"is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        self.unread.pop(name, None)
        return tensor

    def drop_if_equal(self, name: str, other: str) -> None:
        """Counts a tensor as read if it is a copy of another."""
        mine, theirs = self._load(name, None), self._load(other, None)
        if mine.dtype is theirs.dtype and mine.itemsize > 1 and torch.equal(mine, theirs):
            del self.unread[name]

    def _shape(self, name: str) -> list[int]:
        raise NotImplementedError

    def _load(self, name: str, index: int | None) -> Tensor:
        """The whole tensor, or one entry of its first dimension."""
        raise NotImplementedError


class OneMatrix(Tensors):
    """The same names, for one expert of stacked tensors, and transposed if need be."""

    def __init__(self, whole: Tensors, expert: int | None, count: int, is_transposed: bool) -> None:
        self.files, self.unread = whole.files, whole.unread
        self._whole, self._expert, self._count = whole, expert, count
        self._is_transposed = is_transposed

    def _shape(self, name: str) -> list[int]:
        shape = self._whole.shape(name)
        if self._expert is not None and shape[:1] != [self._count]:
            self.fail(name, f"has shape {shape}, but the config calls for {self._count} experts")
        shape = shape if self._expert is None else shape[1:]
        return shape[::-1] if self._is_transposed else shape

    def _load(self, name: str, index: int | None) -> Tensor:
        tensor = self._whole._load(name, self._expert)
        return tensor.T if self._is_transposed and tensor.dim() == 2 else tensor


class InMemory(Tensors):
    """A state dict, such as that of a mapped pickle."""

    def __init__(self, state: Mapping[str, Tensor], source: Path) -> None:
        super().__init__(dict.fromkeys(state, source))
        self._state = state

    def is_fp8(self, name: str) -> bool:
        return self._state[name].dtype is torch.float8_e4m3fn

    def _shape(self, name: str) -> list[int]:
        return list(self._state[name].shape)

    def _load(self, name: str, index: int | None) -> Tensor:
        return (self._state[name] if index is None else self._state[name][index]).detach().clone()


class SafeTensors(Tensors):
    """Reads without mapping, so that the pages read so far do not pile up."""

    def __init__(self, paths: Mapping[Path, Path], closing: contextlib.ExitStack) -> None:
        """`paths` leads from the name that errors give a file to the one that opens it."""
        super().__init__({})
        self._open = {file: closing.enter_context(_open(file, to)) for file, to in paths.items()}
        self.metadata = {file: opened.metadata() or {} for file, opened in self._open.items()}
        for file, opened in self._open.items():
            for name in opened.keys():  # noqa: SIM118
                if self.files.setdefault(name, file) != file:
                    self.fail(name, f"is in {file.name} too")
        self.unread = dict.fromkeys(self.files)

    def is_fp8(self, name: str) -> bool:
        return bool(self._open[self.files[name]].get_slice(name).get_dtype() == "F8_E4M3")

    def _shape(self, name: str) -> list[int]:
        return list(self._open[self.files[name]].get_slice(name).get_shape())

    def _load(self, name: str, index: int | None) -> Tensor:
        file = self._open[self.files[name]]
        try:
            tensor: Tensor = file.get_tensor(name) if index is None else file.get_slice(name)[index]
        except SafetensorError as error:
            self.fail(
                name, f"cannot be read, as if the file was written while it was read: {error}"
            )
        return tensor


def _open(file: Path, path: Path) -> Any:
    try:
        return safe_open(path, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        cause = _cut_tensor(path) or error
        raise CheckpointError(f"{file} is missing, truncated or damaged: {cause}") from None


def _cut_tensor(path: Path) -> str | None:
    """safetensors does not say which tensor a short file ends in."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size)) if size <= _LARGEST_HEADER else {}
        left = path.stat().st_size - 8 - size
        ends = [
            (x["data_offsets"][1], name) for name, x in header.items() if name != "__metadata__"
        ]
        cut = [name for end, name in sorted(ends) if end > left]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return f"it ends before tensor {cut[0]} does" if cut else None
