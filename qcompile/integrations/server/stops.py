"""Stop strings, which end an answer and are no part of it."""

from typing import Any

from .joining import JoiningQueue


def before_stop(text: str, stops: list[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class StopFilter:
    """Passes on a text that comes in pieces, up to its first stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        """The end of the text, for as long as a stop string may start in it."""
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        if self.has_stopped:
            return ""
        text = self._held + piece
        free = before_stop(text, self._stops)
        self.has_stopped = free != text
        if not self.has_stopped:
            starts = (
                i for i in range(len(text)) if any(x.startswith(text[i:]) for x in self._stops)
            )
            free = text[: next(starts, len(text))]
        self._held = "" if self.has_stopped else text[len(free) :]
        return free

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class StoppingQueue:
    """Takes a stream's items for a queue: text, tool calls, an error, or None at its end."""

    def __init__(self, queue: JoiningQueue, stops: list[str]) -> None:
        self._queue, self._filter = queue, StopFilter(stops)
        self._kind: type[str] = str
        """Of the latest text. A model's reasoning has a type of its own."""

    def put_nowait(self, item: Any) -> None:
        if type(item) is not self._kind and (held := self._filter.flush()):
            self._queue.put_nowait(self._kind(held))
        if not isinstance(item, str):
            self._queue.put_nowait(item)
            return
        self._kind = type(item)
        if text := self._filter.feed(item):
            self._queue.put_nowait(self._kind(text))
