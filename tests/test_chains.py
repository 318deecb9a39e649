"""Attention gives a token the same bits alone and in a chain of guesses."""

import pytest
import torch
from support import ISAS, error

from qcompile.kernels.cpu.attention import NativeAttention
from qcompile.passes.graph import nodes
from qcompile.passes.graph.sites import Heads, Pages, Scores
from qcompile.program.steps.attention import LONGEST_CHAIN

DTYPES = [
    torch.float32, torch.bfloat16, torch.float16,
    torch.int8, torch.float8_e4m3fn, torch.float8_e5m2,
]  # fmt: skip
PASTS = torch.tensor([503, 0, 250], dtype=torch.int32)
"""Two of the chains cross from one chunk of keys into the next."""


def cache_with(dtype, keys, values):
    """Shuffled pages that were used before."""
    sequences, heads, tokens, size = keys.shape
    pages = torch.full((sequences * 17, 1, 2, heads, 32, size), torch.nan).to(dtype)
    scales = torch.full(pages.shape[:-1], torch.nan) if dtype.itemsize == 1 else None
    table = torch.randperm(len(pages), dtype=torch.int32).view(sequences, -1)
    lengths = torch.full([sequences], tokens, dtype=torch.int32)
    torch.ops.qcompile.cache_append(pages, scales, table, lengths, 0, keys, values)
    return pages, scales, table


def paged(cache, lengths, rows=slice(None)):
    pages, scales, table = cache
    longest = int(lengths[rows].max())
    return Pages(pages, scales, table[rows], lengths[rows], 0, longest, torch.float32)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "group"), [(64, 3), (32, 1), (24, 5)])
def test_neither_chain_nor_batch_nor_threads_change_a_bit(isa, dtype, size, group, threads):
    keys, values = torch.randn(2, 3, 2, 520, size)
    # In 8 bits, such an offset gives the second head an anchor.
    keys[:, 1] += 6
    cache, query = cache_with(dtype, keys, values), torch.randn(3, 2 * group, LONGEST_CHAIN, size)
    scores = Scores(size**-0.5, causal=True, from_end=True)
    for attention_dtype in ("int8", "float"):
        attend = NativeAttention(isa, attention_dtype).attend
        arguments = Heads(query), paged(cache, PASTS + LONGEST_CHAIN), scores, torch.float32
        threads(3)
        chain = attend(*arguments)
        assert error(chain, nodes.attention(*arguments)) < 2e-4
        threads(1)
        for token in range(LONGEST_CHAIN):
            row = slice(token % 3, token % 3 + 1)
            own = Heads(query[row, :, token, None]), paged(cache, PASTS + token + 1, row)
            assert torch.equal(attend(*own, scores, torch.float32)[0, 0], chain[row][0, token])


def causal_masks(first, count):
    """Ways to hide the future, and the first 20 keys, from `count` tokens."""
    keys = torch.arange(first + count)
    seen = (keys <= torch.arange(first, first + count)[:, None]) & (keys >= 20)
    lowest = torch.finfo(torch.float32).min
    return {
        "keep": {"keep": seen},
        "bias": {"bias": torch.where(seen, -keys / 100, lowest)},
        "window": {"window": (first - 245, first), "fill": lowest},
        "soft cap": {"keep": seen, "soft_cap": 2.0, "sinks": torch.ones(2)},
    }


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, None], ids=str)
@pytest.mark.parametrize("mask", causal_masks(0, 1))
def test_a_broken_guess_reaches_no_earlier_token_under_any_mask(isa, dtype, mask):
    (keys, values), query = torch.randn(2, 1, 2, 260, 32), torch.randn(1, 2, 10, 32)
    keys[:, :, -1], values[:, :, -1] = torch.nan, torch.inf
    cache = dtype and cache_with(dtype, keys, values)

    def attend(first, count):
        end = 250 + first + count
        dense = Heads(keys[:, :, :end]), Heads(values[:, :, :end])
        source = paged(cache, torch.tensor([end], dtype=torch.int32)) if cache else dense
        scores = Scores(0.2)._replace(**causal_masks(250 + first, count)[mask])
        own = Heads(query[:, :, first : first + count])
        return NativeAttention(isa, "int8").attend(own, source, scores, torch.float32)

    alone = torch.cat([attend(token, 1) for token in range(9)], 1)
    assert torch.equal(attend(0, 10)[:, :9], alone)
