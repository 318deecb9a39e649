"""A save replaces several files, yet a reader sees all of the old ones or all of the new.

A save is written into a hidden subfolder, and takes effect when that is renamed to `.saved`. Its
files then move up one by one. Readers look in `.saved` first, so a save that is killed at any
point leaves one whole model, and the next save finishes or removes what it left.
"""

import contextlib
import errno
import fnmatch
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import file_system

_UNFINISHED, _FINISHED = ".saving-", ".saved"
_MODEL_FILES = ("*.safetensors", "*.index*.json", "*config.json", "pytorch_model*.bin")
_ATTEMPTS = 100
"""One fails only if a save takes effect in the moment that it takes to open the files."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or in a format that qcompile does not read."""


class _OpenFile(NamedTuple):
    path: Path
    descriptor: int


class Snapshot:
    """A folder's model files as they were at one moment. Being open, they outlast a save."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, _OpenFile] = {}
        self._versions: dict[str, tuple[int, ...]] = {}

    def __enter__(self) -> "Snapshot":
        for _ in range(_ATTEMPTS):
            with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
                self._files = _open_all(self.folder, first)
                self._versions = _versions(self._files)
                if _versions(_open_all(self.folder, second)) == self._versions:
                    self._closing = first.pop_all()
                    return self
        raise CheckpointError(f"{self.folder} keeps changing; load it when no one is saving")

    def __exit__(self, *_: object) -> None:
        """Other tools write into a file, where we replace it."""
        with self._closing:
            for name, version in _versions(self._files).items():
                if version != self._versions[name]:
                    raise CheckpointError(
                        f"{self.folder / name} was written while it was read; load it again"
                    )

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def matching(self, pattern: str) -> list[str]:
        return fnmatch.filter(self._files, pattern)

    def path_to(self, name: str) -> Path:
        """Leads to the open file, whatever has its name by now."""
        if name not in self:
            raise FileNotFoundError(
                errno.ENOENT, os.strerror(errno.ENOENT), str(self.folder / name)
            )
        return file_system.path_to_open_file(*self._files[name])


def _open_all(folder: Path, closing: contextlib.ExitStack) -> dict[str, _OpenFile]:
    """Looks where a file moves from before where it moves to, and so never misses one."""
    files: dict[str, _OpenFile] = {}
    for place in (folder / _FINISHED, folder):
        for name in _model_files(place):
            if name not in files:
                with contextlib.suppress(FileNotFoundError):
                    descriptor = closing.enter_context(file_system.opened(place / name))
                    files[name] = _OpenFile(place / name, descriptor)
    return files


def _model_files(place: Path) -> list[str]:
    try:
        names = [path.name for path in place.iterdir()]
    except FileNotFoundError:
        return []
    return sorted({name for pattern in _MODEL_FILES for name in fnmatch.filter(names, pattern)})


def _versions(files: dict[str, _OpenFile]) -> dict[str, tuple[int, ...]]:
    stats = {name: os.fstat(file.descriptor) for name, file in files.items()}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def has_unfinished_save(folder: Path) -> bool:
    """Whether some of a save's files have yet to move up, so that only a snapshot is whole."""
    return (folder / _FINISHED).exists()


@contextlib.contextmanager
def replacing_files(folder: Path, outdated: str | None = None) -> Iterator[Path]:
    """Gives an empty folder. If the block ends well, its files replace those of `folder`.

    Other files that match `outdated` are then removed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with file_system.locked(folder):
        for abandoned in folder.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(abandoned)
        _move_up(folder)
        scratch = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=folder))
        try:
            shutil.copymode(folder, scratch)
            yield scratch
            for path in (*scratch.iterdir(), scratch):
                file_system.flush(path)
            written = {path.name for path in scratch.iterdir()}
            scratch.rename(folder / _FINISHED)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _move_up(folder)
        for path in folder.glob(outdated) if outdated else ():
            if path.name not in written:
                path.unlink()


def _move_up(folder: Path) -> None:
    if (finished := folder / _FINISHED).exists():
        for path in sorted(finished.iterdir()):
            path.replace(folder / path.name)
        finished.rmdir()
