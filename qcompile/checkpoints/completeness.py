"""Whether a checkpoint gave a model all its weights, and has none left over."""

from collections.abc import Mapping
from typing import Any

import transformers

from .architecture import skeleton_of, stated_class
from .checkpoint import Checkpoint
from .transformers_internals import not_ignored


def check_complete(
    model: Any, checkpoint: Checkpoint, missing: set[str], unused: Mapping[str, str]
) -> None:
    """`unused` leads from names to keys. Another class than the checkpoint's may swap its head."""
    missing, extra = not_ignored(model, missing, set(unused))
    config, fail = model.config, checkpoint.tensors.fail
    writer = stated_class(config)
    is_other = writer is not None and not isinstance(model, writer)
    # Of a larger model's checkpoint, such as one with a vision tower, only a part may be asked for.
    if writer is not None and not isinstance(config, writer.config_class):
        extra = set()
    elif (missing or extra) and is_other:
        written = _names(writer, config)
        missing = {name for name in missing if _bare(name, model) in written}
        extra = {name for name in extra if _bare(name, model) not in written}
    # A float checkpoint may keep the heads of its pretraining, which its own class leaves out.
    head = transformers.MODEL_FOR_PRETRAINING_MAPPING.get(type(config), None)
    if extra and checkpoint.reader is None and head is not None:
        pretrained = _names(head, config)
        extra = {name for name in extra if _bare(name, model) not in pretrained}
    for name in sorted(missing):
        fail(name, "is missing")
    if extra:
        first, *others = (key for name, key in unused.items() if name in extra)
        rest = f", nor have {', '.join(others[:4])}{', ...' * (len(others) > 4)}" if others else ""
        place = f"{type(model).__name__} or in the stated quantization format"
        fail(first, f"has no place in {place}{rest}")


def _names(model_class: Any, config: Any) -> set[str]:
    skeleton = skeleton_of(model_class, config)
    return {_bare(name, skeleton) for name in skeleton.state_dict()}


def _bare(name: str, model: Any) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")
