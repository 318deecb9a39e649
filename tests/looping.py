"""What the tests of the decoding loop share."""

import contextlib
import itertools
from unittest import mock

import torch

from qcompile.serving.decoding import guessing, loop
from qcompile.serving.decoding.passes import Passes

REPEATING = torch.arange(3, 11).repeat(7)[None]
"""A prompt that invites guesses. A few more tokens cross the end of a page."""


def transformers_loop():
    """On the same graphs, so that results must be equal bit for bit."""
    return mock.patch.object(loop, "why_not_for", return_value="a test asks for it")


@contextlib.contextmanager
def logged_passes():
    """Gives each pass's rows, its tokens, and whether it was replayed.

    Every pass seems to take as long, so that the guesses do not depend on the machine.
    """
    log, run = [], Passes.run

    def logged(self, ids):
        logits = run(self, ids)
        log.append((*ids.shape, self.was_replayed))
        return logits

    clock = itertools.count().__next__
    with (
        mock.patch.object(Passes, "run", logged),
        mock.patch.object(guessing, "perf_counter", clock),
    ):
        yield log


class Streamer:
    def __init__(self, on_token=lambda count: None):
        self.seen, self.on_token = [], on_token

    def put(self, tokens):
        self.seen.append(tokens.tolist())
        self.on_token(len(self.seen) - 1)

    def end(self):
        self.seen.append("end")


def assert_same(ours, theirs):
    """Two results of `generate()`."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.tolist() == theirs.tolist()
        return
    assert list(ours) == list(theirs)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    for name in ours.keys() & {"scores", "logits"}:
        assert torch.equal(torch.stack(ours[name]), torch.stack(theirs[name]))
    caches = (getattr(x.cache, "self_attention_cache", x.cache) for x in (ours, theirs))
    for a, b in zip(*(cache.layers for cache in caches), strict=True):
        assert torch.equal(a.keys, b.keys)
        assert torch.equal(a.values, b.values)
