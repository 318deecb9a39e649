"""Keys with a large common offset in an 8-bit cache."""

import pytest
import torch
import torch.nn.functional as F
from support import error

from qcompile.formats import pages as reference

ops = torch.ops.qcompile
each_dtype = pytest.mark.parametrize("dtype", reference.DTYPES.values(), ids=str)
VALUE_ROUNDING = {torch.int8: 0.01, torch.float8_e4m3fn: 0.03, torch.float8_e5m2: 0.06}
OFFSETS = torch.tensor([0, 6, 12, 20, 60])[:, None, None]
"""By head: one without an anchor, and one for each count of borrowed bits."""


def states(size, tokens=70):
    keys, values = torch.randn(2, 2, len(OFFSETS), tokens, size)
    return keys + OFFSETS * torch.randn(size).sign(), values


def filled(append, dtype, keys, values, ends):
    """A cache that was used before, and then took the tokens up to each end in turn."""
    pages = torch.full((8, 1, 2, len(OFFSETS), 32, keys.shape[-1]), 99.0).to(dtype)
    cache = [pages, torch.full(pages.shape[:-1], -1.0), torch.arange(8).view(2, 4).int(), None, 0]
    for start, end in zip([0, *ends], ends, strict=False):
        cache[3] = torch.tensor([end, end]).int()
        append(*cache, keys[:, :, start:end], values[:, :, start:end])
    return cache


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("size", [24, 64])
@each_dtype
def test_the_bytes_are_the_references_however_the_tokens_arrive(dtype, size):
    keys, values = states(size)
    keys[:, :, 5] = torch.randn(size) / 100
    expected = filled(reference.append, dtype, keys, values, [70])
    for append in (ops.cache_append, reference.append):
        pages, scales, *_ = filled(append, dtype, keys, values, [1, 2, 40, 70])
        assert torch.equal(pages.view(torch.int8), expected[0].view(torch.int8))
        assert torch.equal(scales, expected[1])
    assert (scales[0, 0, 0, :, 0] < 0).tolist() == [False, True, True, True, True]
    # A key far from the anchor keeps its own precision.
    assert error(ops.cache_read(*expected, 70, torch.float32)[0][:, 1:, 5], keys[:, 1:, 5]) < 0.01


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("size", [24, 64])
@each_dtype
def test_an_offset_costs_attention_little_in_prefill_and_decoding(dtype, size):
    keys, values = states(size)
    cache = filled(ops.cache_append, dtype, keys, values, [70])
    stored = ops.cache_read(*cache, 70, torch.float32)
    for tokens in (1, 40):
        query = torch.randn(2, 2 * len(OFFSETS), tokens, size)
        keep = torch.arange(70) <= torch.arange(70 - tokens, 70)[:, None]
        exact, on_stored = (
            F.scaled_dot_product_attention(query, *sides, keep, enable_gqa=True)
            for sides in ((keys, values), stored)
        )
        result = ops.paged_attention(query, *cache)
        assert error(result, on_stored) < 1e-4
        assert error(result[:, 2:], exact[:, 2:]) < VALUE_ROUNDING[dtype] + 0.02


def test_the_thread_count_changes_no_byte():
    keys, values = states(64, 128)
    threads, caches = torch.get_num_threads(), []
    for count in (3, threads):
        torch.set_num_threads(count)
        caches.append(filled(ops.cache_append, torch.int8, keys, values, [128]))
    assert torch.equal(caches[0][0], caches[1][0])
