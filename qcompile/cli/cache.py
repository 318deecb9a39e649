"""`qcompile cache`: the constants and plans kept in `cache_dir`."""

import argparse
import shutil
from typing import Any

from ..config import DEVICE_TYPES, Config
from ..messages import format_bytes
from ..weights import disk


def run(arguments: argparse.Namespace) -> tuple[Any, str]:
    config = Config(cache_dir=arguments.dir)
    folders = sorted(
        {folder for device in DEVICE_TYPES if (folder := config.for_device(device).cache_dir)}
    )
    entries = [entry for folder in folders for entry in disk.entries(folder)]
    size = sum(entry.stat().st_size for entry in entries if entry.is_file())
    data = {"folders": list(map(str, folders)), "entries": len(entries), "bytes": size}
    if not folders:
        return data, "No cache is in use. Set QCOMPILE_CACHE_DIR, or pass --dir."
    summary = f"{len(entries)} entries, {format_bytes(size)}, in {', '.join(map(str, folders))}"
    if arguments.action == "info":
        return data, summary
    for entry in entries:
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
    return data, f"removed {summary}"
