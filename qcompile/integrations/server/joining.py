"""Sends the text of tokens that arrive together as one chunk, since each costs a client time."""

import asyncio
from typing import Any


class JoiningQueue:
    """Takes a stream's items for a queue, on the event loop's thread."""

    def __init__(self, queue: asyncio.Queue[Any]) -> None:
        self._queue = queue
        self._pieces: list[str] = []
        """All of one type, since a model's reasoning has its own."""

    def put_nowait(self, item: Any) -> None:
        if self._pieces and type(item) is not type(self._pieces[0]):
            self._flush()
        if not isinstance(item, str):
            self._queue.put_nowait(item)
            return
        if not self._pieces:
            asyncio.get_running_loop().call_soon(self._flush)
        self._pieces.append(item)

    def _flush(self) -> None:
        pieces, self._pieces = self._pieces, []
        if pieces:
            self._queue.put_nowait(type(pieces[0])("".join(pieces)))
