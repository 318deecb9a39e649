"""The `quantization_config` of a model's config."""

from typing import Any

METHOD = "qcompile"
WEIGHTS_KEY = "weights"
"""Names a saved model's file, or the index of its shards."""

_KEYS = ("quantization_config", "compression_config")


def take_settings(config: Any) -> dict[str, Any] | None:
    """Removes them from a config or its entries, and from its parts, such as `text_config`."""
    entries = config if isinstance(config, dict) else vars(config)
    found = [entries.pop(key, None) for key in _KEYS]
    parts = (part for part in entries.values() if isinstance(part, dict) or _is_config(part))
    first: Any = next(filter(None, [*found, *map(take_settings, parts)]), None)
    settings: dict[str, Any] | None = first.to_dict() if hasattr(first, "to_dict") else first
    return settings


def _is_config(value: object) -> bool:
    return hasattr(value, "sub_configs")
