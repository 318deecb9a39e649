"""Counts the frames that Dynamo traces."""

import contextlib

from torch._dynamo.utils import counters


def traces():
    return counters["frames"]["total"]


@contextlib.contextmanager
def no_trace():
    before = traces()
    yield
    assert traces() == before
