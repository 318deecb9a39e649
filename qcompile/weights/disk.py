"""`cache_dir`: constants, mapped so that processes share their pages, and plans, as JSON.

An entry is its tensors' bytes, each padded to 64, then a JSON index, the index's length in 8
bytes, and a 16-byte checksum of the entry's name and all that came before. Any failure costs only
time.
"""

import contextlib
import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from .watch import raw_bytes

LIMIT = 64 * 10**9
"""Of a folder's entries, in bytes. Past it, those that have gone unused for longest are removed."""

_SUFFIX, _PLAN_SUFFIX = ".qconst", ".qplan"
_ALIGNMENT = 64
_log = logging.getLogger("qcompile")
_room: dict[Path, int] = {}
"""What this process may add to each folder before it measures that again."""


def entry_path(folder: Path, config_hash: str, content_hash: str) -> Path:
    return folder / f"{config_hash}-{content_hash}{_SUFFIX}"


def plan_path(folder: Path, key: str, content_hash: str) -> Path:
    return folder / f"{key}-{content_hash}{_PLAN_SUFFIX}"


def entries(folder: Path) -> list[Path]:
    """The finished entries, and those that a killed process left half written."""
    return sorted([*folder.glob(f"*{_SUFFIX}*"), *folder.glob(f"*{_PLAN_SUFFIX}*")])


def plans(folder: Path, key: str) -> list[Path]:
    """The last used comes first."""
    return list(_sizes_by_last_use(folder.glob(f"{key}-*{_PLAN_SUFFIX}")))


def _sizes_by_last_use(paths: Iterable[Path]) -> dict[Path, int]:
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            status, parts = path.stat(), path.iterdir() if path.is_dir() else [path]
            found.append((status.st_mtime_ns, path, sum(part.stat().st_size for part in parts)))
    return {path: size for _, path, size in sorted(found, reverse=True)}


def remove(paths: Iterable[Path]) -> None:
    """A process that has one mapped keeps its pages."""
    for path in paths:
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _make_room(folder: Path, size: int) -> None:
    _room[folder] = _room.get(folder, 0) - size
    if _room[folder] < 0:
        sizes = _sizes_by_last_use(entries(folder))
        left = LIMIT - size - sum(sizes.values())
        while left < 0 and sizes:
            oldest, freed = sizes.popitem()
            remove([oldest])
            left += freed
        # Other processes write too.
        _room[folder] = min(left, LIMIT // 64)


def write_text(path: Path, text: str) -> None:
    write(path, torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8))


def read_text(path: Path) -> bytes | None:
    return bytes(raw_bytes(data)) if isinstance(data := read(path), Tensor) else None


def write(path: Path, constant: Any) -> bool:
    tensors = constant if type(constant) is tuple else (constant,)
    if not all(
        type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel()
        for tensor in tensors
    ):
        return False
    kept = [tensor.cpu().contiguous() for tensor in tensors]
    layout = [[str(tensor.dtype).removeprefix("torch."), list(tensor.shape)] for tensor in kept]
    index = json.dumps({"tuple": type(constant) is tuple, "tensors": layout}).encode()
    pieces = [piece for x in kept for piece in (raw_bytes(x), bytes(-x.nbytes % _ALIGNMENT))]
    pieces += [index, len(index).to_bytes(8, "little")]
    checksum = xxhash.xxh3_128(path.name.encode())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path.parent, sum(memoryview(piece).nbytes for piece in pieces) + 16)
        with tempfile.TemporaryDirectory(prefix=f"{path.name}.", dir=path.parent) as scratch:
            with (partial := Path(scratch, "partial")).open("wb") as file:
                for piece in pieces:
                    file.write(piece)
                    checksum.update(piece)
                file.write(checksum.digest())
            partial.replace(path)
    except OSError as error:
        _log.info("could not write %s: %s", path, error)
        return False
    return True


def read(path: Path) -> Tensor | tuple[Tensor, ...] | None:
    try:
        size = path.stat().st_size
        # Unlike the mmap module, torch keeps no file descriptor open for each map.
        data = torch.from_file(os.fspath(path), shared=False, size=size, dtype=torch.uint8)
    except (OSError, RuntimeError):
        return None
    view = memoryview(raw_bytes(data)).cast("B")
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(view[:-16])
    if checksum.digest() != view[-16:]:
        _log.info("%s is damaged and will be rebuilt", path)
        return None
    with contextlib.suppress(OSError):  # The folder may be read-only.
        os.utime(path)
    index = json.loads(bytes(view[-24 - int.from_bytes(view[-24:-16], "little") : -24]))
    tensors, start = [], 0
    for name, shape in index["tensors"]:
        dtype = getattr(torch, name)
        nbytes = math.prod(shape) * dtype.itemsize
        tensors.append(data[start : start + nbytes].view(dtype).view(shape))
        start += nbytes + -nbytes % _ALIGNMENT
    return tuple(tensors) if index["tuple"] else tensors[0]
