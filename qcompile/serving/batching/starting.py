"""Decides whether a model's continuous batching runs on the paged kernels."""

from collections.abc import Callable
from typing import Any

from ...config import Config
from . import scheduler_internals as scheduler
from .packing import Packer, Record, why_not_packed
from .sizing import sized


def start_batching(
    start: Callable[[Any, Any], Any], settings: Any, hints: Any, model: Any, options: Config,
    record: Record,
) -> tuple[Any, str | None]:  # fmt: skip
    """The manager that `start` makes, and the reason if it keeps transformers' own cache."""
    packer = None
    reason = (
        scheduler.why_not_this_release()
        or scheduler.why_not_taken_over(settings)
        or why_not_packed(model)
    )
    if reason is None and not (packer := Packer(model.eval(), options, record)).has_pages:
        packer, reason = None, "the model's layers cache keys of different shapes"
    settings = sized(settings, hints, model, options, is_paged=packer is not None)
    if packer is not None:
        settings.auto_switch_to_flash = False
    manager = start(settings, hints)
    if packer is not None and scheduler.is_new(manager):
        scheduler.take_over(manager, packer)
    return manager, reason
