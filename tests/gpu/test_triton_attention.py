"""Triton's paged cache against the references of `qcompile.formats.pages`."""

import pytest
import torch
from gpu_route import DEVICE, KERNELS, moved
from support import error

from qcompile.formats import pages
from qcompile.passes.graph import nodes
from qcompile.passes.graph.sites import Heads, Pages, Scores

KERNEL = KERNELS["triton_paged_attention"]
each_dtype = pytest.mark.parametrize(
    "dtype", [*pages.DTYPES.values(), torch.float16, torch.float32], ids=str
)


@pytest.fixture(autouse=True)
def few_shares(monkeypatch):
    KERNEL.load()
    if DEVICE == "cpu":
        monkeypatch.setattr("qcompile.kernels.triton.attention._MOST_SHARES", 4)


def empty_cache(dtype, size):
    scales = torch.zeros(9, 2, 2, 2, 16) if dtype.itemsize == 1 else None
    return (
        torch.zeros(9, 2, 2, 2, 16, size, dtype=dtype),
        scales,
        torch.randperm(8).view(2, 4).int(),
    )


def keys_and_values(tokens, size):
    """The second head's first token is an anchor."""
    offsets = torch.randn(2, 1, size) * torch.tensor([0, 30])[:, None, None]
    return torch.randn(2, 2, tokens, size) + offsets, torch.randn(2, 2, tokens, size)


@each_dtype
@pytest.mark.parametrize("size", [64, 24])
def test_appending_stores_what_the_reference_does(dtype, size):
    expected, (keys, values) = empty_cache(dtype, size), keys_and_values(4, size)
    cache = [x if x is None else x.clone().to(DEVICE) for x in expected]
    keys[0, 1, 2] *= 0.01
    for first, end in ((0, 3), (3, 4)):
        new = torch.tensor([end, end]).int(), 1, keys[:, :, first:end], values[:, :, first:end]
        pages.append(*expected, *new)
        KERNEL.append(*cache, *moved(new))
    whole = torch.tensor([4, 4]).int(), 1, 4, torch.float32
    stored = pages.read(*(x if x is None else x.cpu() for x in cache), *whole)
    # A GPU's division may differ in the last bit, and so round a tie the other way.
    for result, reference in zip(stored, pages.read(*expected, *whole), strict=True):
        assert error(result, reference) <= (0 if DEVICE == "cpu" else 2e-3)
    assert not cache[0].view(torch.int8)[:, 0].any()


@each_dtype
@pytest.mark.parametrize(("tokens", "size"), [(1, 64), (13, 24)])
@pytest.mark.parametrize("masking", ["causal", "keep", "bias and cap"])
def test_attention_matches_float_attention_on_the_stored_values(dtype, tokens, size, masking):
    cache = *empty_cache(dtype, size), torch.tensor([50, 50]).int(), 1
    pages.append(*cache, *keys_and_values(50, size))
    query, scores = torch.randn(2, 6, tokens, size), Scores(size**-0.5)
    if masking == "causal":
        scores = scores._replace(causal=True, from_end=True)
    elif masking == "keep":
        scores = scores._replace(
            keep=torch.rand(2, 1, 1, 50) > torch.tensor([0.3, 1])[:, None, None, None]
        )
    else:
        scores = scores._replace(bias=torch.randn(6, tokens, 50), soft_cap=2.0)
    query = query.half() if dtype is torch.float16 else query
    expected = nodes.attention(
        Heads(query), Pages(*cache, 50, torch.float32), scores, torch.float32
    )

    def attend_by(kernel):
        operands = moved((Heads(query), Pages(*cache, 50, dtype), scores))
        return kernel.attend(*operands, query.dtype).cpu()

    assert error(attend_by(KERNEL), expected) < 2e-3
    if (tokens, masking) == (1, "causal"):
        assert error(attend_by(KERNELS["triton_paged_attention_sm70"]), expected) < 2e-3


@pytest.mark.parametrize(("programs", "shares"), [(8, 32), (64, 4), (512, 1)])
def test_few_sequences_share_their_keys_among_many_programs(programs, shares, monkeypatch):
    from qcompile.kernels.triton.attention import share_count

    monkeypatch.undo()
    assert share_count(programs) == shares
