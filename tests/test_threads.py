"""However many threads share a step, each piece of work is done, and with the same bits."""

import pytest
import torch
from support import ISAS
from test_kernels import FORMATS, kernel_and_constant

from qcompile.formats import rounding
from qcompile.kernels.cpu.attention import NativeAttention
from qcompile.passes.graph.sites import Heads, Scores


def assert_same_on_any_count(run, set_threads):
    set_threads(1)
    expected = run()
    for count in (2, 7, 13, 64):
        set_threads(count)
        assert torch.equal(run(), expected), count


@pytest.mark.parametrize("format", FORMATS[:3], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 100])
def test_threads_change_no_bit_of_a_linear_layer(format, tokens, threads):
    weight, x = rounding.quantize(torch.randn(1100, 1056), format), torch.randn(tokens, 1056)
    kernel, constant = kernel_and_constant(f"cpu_*_{ISAS[0]}", weight, "dynamic")
    assert_same_on_any_count(lambda: kernel(x, constant, None), threads)


@pytest.mark.parametrize("queries", [1, 9, 130])
def test_threads_change_no_bit_of_attention(queries, threads):
    query = Heads(torch.randn(2, 6, queries, 64))
    keys = tuple(map(Heads, torch.randn(2, 2, 2, 900, 64)))
    keep = torch.arange(900) >= torch.tensor([0, 300]).view(2, 1, 1, 1)
    scores = Scores(0.125, keep=keep, causal=True, from_end=True)
    attend = NativeAttention(ISAS[0], "int8").attend
    assert_same_on_any_count(lambda: attend(query, keys, scores, torch.float32), threads)
