"""A checkpoint's files. They are only ever parsed, and each error names the file at fault."""

import json
from pathlib import Path
from typing import Any

from .folder import CheckpointError, Snapshot
from .settings import METHOD, WEIGHTS_KEY

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS = "model.safetensors"
OWN_WEIGHTS = "qcompile.safetensors"
"""transformers alone does not look for this name, and so fails instead of misreading the bits."""
OWN_FILES = "qcompile*.safetensors*"

# These may name a repository of kernels, which transformers would download and run.
_UNSAFE_SETTINGS = ("attn_implementation", "experts_implementation", "fusion_config")


def index_of(weights: str) -> str:
    return f"{weights}.index.json"


def usual_names(variant: str | None) -> tuple[str, str]:
    """Those that `save_pretrained` gives to a model's one file, and to the index of its shards."""
    stem = f".{variant}" if variant else ""
    return f"model{stem}.safetensors", f"{WEIGHTS}.index{stem}.json"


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


def own_weights(settings: dict[str, Any] | None) -> str:
    """The name that a saved model's config gives its file or its index."""
    is_own = settings is not None and settings.get("quant_method") == METHOD
    return str((settings or {}).get(WEIGHTS_KEY, OWN_WEIGHTS)) if is_own else OWN_WEIGHTS


def files_of(snapshot: Snapshot, name: str) -> list[str]:
    """The shards that an index lists, or else the one file."""
    if not name.endswith(".json"):
        return [name]
    listed = read_json(snapshot, name).get("weight_map")
    shards = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise CheckpointError(
            f"{snapshot.folder / name} must list files of its own folder, got {shards}"
        )
    return shards


def weight_files(snapshot: Snapshot, own: str, variant: str | None) -> list[str]:
    """Tools leave each other's files in place, so a folder may hold an older model as well."""
    single, index = usual_names(variant)
    own = next((name for name in (own, index_of(OWN_WEIGHTS)) if name in snapshot), own)
    models = {name: files_of(snapshot, name) for name in (own, single) if name in snapshot}
    if index in snapshot:
        shards = files_of(snapshot, index)
        # `save_pretrained` deletes the shards of an earlier model, but not their index.
        if not models or any(name in snapshot and name not in models for name in shards):
            models[index] = shards
    if own in models:
        models |= {name: [name] for name in snapshot.matching("pytorch_model*.bin")}
    if len(models) > 1:
        raise CheckpointError(
            f"{snapshot.folder} holds more than one model, in {' and '.join(models)}; "
            "remove the one that qcompile should not load"
        )
    if models:
        return next(iter(models.values()))
    if len(found := snapshot.matching("*.safetensors")) != 1 or variant:
        raise CheckpointError(f"{snapshot.folder} has no {single}; no other kind of file is read")
    return found
