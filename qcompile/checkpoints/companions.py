"""The files that go with a model's weights: its tokenizer, processor and pooling."""

import dataclasses
import fnmatch
import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import HFValidationError

from .hub import Source

_MODULES = "modules.json"
"""sentence-transformers' list of what follows the transformer."""
_NAMES = (
    "tokenizer*", "*_tokens*.json", "*processor*.json", "vocab.*", "merges.txt", "*.model", "*.spm",
    "*.tiktoken", "chat_template.*", "normalizer.json", "sentence_*_config.json",
    "config_sentence_transformers.json", _MODULES,
)  # fmt: skip
_ATTRIBUTE = "qcompile_source"


def remember(model: Any, source: Source, gguf_file: str | None) -> None:
    """A model may be pickled, so it does not keep the token."""
    name = Path(source.name).expanduser().resolve() if source.is_local else source.name
    kept = dataclasses.replace(source, name=name, token=None, force_download=False)
    vars(model)[_ATTRIBUTE] = kept, gguf_file


def copy_companions(model: Any, folder: Path, replace: bool = False) -> None:
    """From where the model came. A folder that has a tokenizer keeps it, unless `replace`."""
    source, gguf_file = vars(model).get(_ATTRIBUTE) or (Source(model.name_or_path), None)
    if not source.name or (any(folder.glob("tokenizer*")) and not replace):
        return
    try:
        if gguf_file is not None:
            _convert_tokenizer(source.fetch([gguf_file]), gguf_file, folder)
        else:
            _copy(source, folder)
    except (OSError, HFValidationError) as error:
        warnings.warn(f"{folder} gets no tokenizer from {source.name}: {error}", stacklevel=1)


def _convert_tokenizer(origin: Path, gguf_file: str, folder: Path) -> None:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(origin, gguf_file=gguf_file)
    except (ValueError, LookupError, AttributeError) as error:
        raise OSError(f"transformers cannot read one from {gguf_file} ({error})") from error
    tokenizer.save_pretrained(folder)


def _copy(source: Source, folder: Path) -> None:
    origin = source.fetch_matching(_NAMES)
    if origin.samefile(folder):
        return
    files = [path for pattern in _NAMES for path in origin.glob(pattern)]
    if (origin / _MODULES).exists():
        modules = json.loads((origin / _MODULES).read_bytes())
        parts = [m["path"] for m in modules if m["path"] and Path(m["path"]).name == m["path"]]
        parts = [part for part in parts if part != ".."]
        source.fetch_matching(f"{part}/*" for part in parts)
        files += [path for part in parts for path in (origin / part).rglob("*")]
    for path in filter(Path.is_file, files):
        if path.parent != origin or not fnmatch.fnmatch(path.name, "*.safetensors"):
            target = folder / path.relative_to(origin)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
