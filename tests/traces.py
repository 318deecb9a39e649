"""Counts the frames that Dynamo traces."""

import contextlib

import pytest
from torch._dynamo.utils import counters

from qcompile.torch_internals.dynamo import can_trace_less


def traces():
    return counters["frames"]["total"]


@contextlib.contextmanager
def no_trace():
    before = traces()
    yield
    assert traces() == before


needs_thrift = pytest.mark.skipif(
    not can_trace_less(), reason="this release of torch traces every block, and fixes sizes of 1"
)
