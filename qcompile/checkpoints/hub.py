"""Finds a checkpoint's folder, and downloads into it only the files that are asked for."""

import contextlib
import dataclasses
import fnmatch
import glob
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

KEYWORDS = ("revision", "token", "cache_dir", "force_download", "local_files_only", "subfolder")
"""Those of `from_pretrained` that say where the files are."""


@dataclasses.dataclass
class Source:
    """A folder, or a repository on the Hub."""

    name: str | Path
    revision: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)
    cache_dir: str | Path | None = None
    force_download: bool = False
    local_files_only: bool = False
    subfolder: str = ""

    @property
    def is_local(self) -> bool:
        if (path := Path(self.name).expanduser()).is_dir():
            return True
        if not isinstance(self.name, str) or path.exists() or self.name[:1] in "./~":
            raise NotADirectoryError(f"{path} is not a checkpoint's folder, nor a .gguf file")
        return False

    def fetch(self, names: Iterable[str]) -> Path:
        """The folder, with those of these files that exist. All calls get the same commit."""
        return self.fetch_matching(map(glob.escape, names))

    def fetch_matching(self, patterns: Iterable[str]) -> Path:
        if self.is_local:
            return Path(self.name).expanduser() / self.subfolder
        allowed = [str(Path(glob.escape(self.subfolder), pattern)) for pattern in patterns]
        try:
            folder = self._download(allowed)
        except LocalEntryNotFoundError:
            if self.cache_dir is None:
                raise
            # The keyword is also the option, which says nothing of where models are.
            self.cache_dir = None
            folder = self._download(allowed)
        self.revision = folder.name
        return folder / self.subfolder

    def listing(self, pattern: str) -> list[str]:
        """The names in the repository's folder. Without the Hub, those that were downloaded."""
        if self._is_offline:
            names = [path.name for path in self.fetch([]).iterdir()]
        else:
            paths = huggingface_hub.list_repo_files(
                str(self.name), revision=self.revision, token=self.token
            )
            names = [Path(p).name for p in paths if Path(p).parent == Path(self.subfolder)]
        return fnmatch.filter(sorted(names), pattern)

    @contextlib.contextmanager
    def preview(self, name: str) -> Iterator[Any]:
        """A stream that downloads only what is read. None if there would be no download to save."""
        path = str(Path(self.subfolder, name))
        if self._is_offline or huggingface_hub.try_to_load_from_cache(
            str(self.name), path, self.cache_dir, self.revision
        ):
            yield None
        else:
            files = huggingface_hub.HfFileSystem(token=self.token)
            with files.open(f"{self.name}/{path}", revision=self.revision) as stream:
                yield stream

    @property
    def _is_offline(self) -> bool:
        return self.is_local or self.local_files_only or huggingface_hub.is_offline_mode()

    def _download(self, patterns: list[str]) -> Path:
        keywords: Any = {name: getattr(self, name) for name in KEYWORDS if name != "subfolder"}
        return Path(
            huggingface_hub.snapshot_download(str(self.name), allow_patterns=patterns, **keywords)
        )
