"""Constants on disk, mapped so that processes share their pages. Any failure costs only time.

An entry is its tensors' bytes, each padded to 64, then a JSON index, the index's length in 8
bytes, and a 16-byte checksum of the entry's name and all that came before.
"""

import json
import logging
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from .watch import raw_bytes

_SUFFIX = ".qconst"
_ALIGNMENT = 64
_log = logging.getLogger("qcompile")


def entry_path(folder: Path, config_hash: str, content_hash: str) -> Path:
    return folder / f"{config_hash}-{content_hash}{_SUFFIX}"


def entries(folder: Path) -> list[Path]:
    """The finished entries, and those that a killed process left half written."""
    return sorted(folder.glob(f"*{_SUFFIX}*"))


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
    index = json.loads(bytes(view[-24 - int.from_bytes(view[-24:-16], "little") : -24]))
    tensors, start = [], 0
    for name, shape in index["tensors"]:
        dtype = getattr(torch, name)
        nbytes = math.prod(shape) * dtype.itemsize
        tensors.append(data[start : start + nbytes].view(dtype).view(shape))
        start += nbytes + -nbytes % _ALIGNMENT
    return tuple(tensors) if index["tuple"] else tensors[0]
