"""Makes deeply recursive Python, such as a trace, a tenth faster."""

from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def with_room_for_frames(function: Callable[[], _Result]) -> _Result:
    """Calls the function.

    CPython keeps frames in chunks of 16 KB, and unmaps a chunk as its first frame returns. So a
    loop at the end of a chunk maps memory for each call that it makes. A frame of just over 256 KB
    gets a chunk of 512 KB, and leaves the rest to those that it calls.
    """
    return function()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**15)
