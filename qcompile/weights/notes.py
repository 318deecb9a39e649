"""What the report should say of a model beyond its sites, left by whoever takes a slower path."""

import weakref

from torch import nn

_notes: "weakref.WeakKeyDictionary[nn.Module, dict[str, str]]" = weakref.WeakKeyDictionary()


def set_note(model: nn.Module, topic: str, text: str | None) -> None:
    """Replaces the note on a topic. None withdraws it."""
    if text is not None:
        _notes.setdefault(model, {})[topic] = text
    elif model in _notes:
        _notes[model].pop(topic, None)


def notes_on(model: nn.Module) -> list[str]:
    """Those of the model and of its parts."""
    return [text for part in model.modules() for text in list(_notes.get(part, {}).values())]


def forget_notes(model: nn.Module) -> None:
    for part in model.modules():
        _notes.pop(part, None)
