"""Attention in each spelling, against eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import ISAS, Apply, compiled, error, rewritten

import qcompile

TOLERANCE = {"float": 1e-5, "int8": 0.02}
sdpa = F.scaled_dot_product_attention


def spelled_out(q, k, v, adjust=lambda scores: scores):
    return adjust(q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])).softmax(-1) @ v


def window(q, k):
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    return (distance >= 0) & (distance < 20)


def repeated(x):
    batch, _, tokens, size = x.shape
    return x[:, :2, None].expand(batch, 2, 2, tokens, size).reshape(batch, 4, tokens, size)


# Each takes the query, key and value, a boolean mask of left padding, and a bias.
SPELLINGS = {
    "plain": lambda q, k, v, keep, bias: sdpa(q, k, v),
    "causal": lambda q, k, v, keep, bias: sdpa(q, k, v, is_causal=True),
    "scale": lambda q, k, v, keep, bias: sdpa(q, k, v, scale=0.05),
    "scaled before the split": lambda q, k, v, keep, bias: sdpa(
        (q.transpose(1, 2).flatten(2) * 0.1).view(2, -1, 4, q.shape[3]).transpose(1, 2),
        k,
        v,
        scale=1.0,
    ),
    "padding": lambda q, k, v, keep, bias: sdpa(q, k, v, keep),
    "bias": lambda q, k, v, keep, bias: sdpa(q, k, v, bias),
    "window": lambda q, k, v, keep, bias: sdpa(q, k, v, window(q, k)),
    "masked rows": lambda q, k, v, keep, bias: sdpa(q, k, v, keep & window(q, k)),
    "grouped": lambda q, k, v, keep, bias: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
    "repeated": lambda q, k, v, keep, bias: sdpa(q, repeated(k), repeated(v)),
    "one query": lambda q, k, v, keep, bias: sdpa(q[:, :, :1], k, v, keep),
    "three dimensions": lambda q, k, v, keep, bias: spelled_out(q[0], k[0], v[0]),
    "spelled out": lambda q, k, v, keep, bias: spelled_out(q, k, v, lambda s: s + bias),
    "filled": lambda q, k, v, keep, bias: spelled_out(
        q, k, v, lambda s: s.masked_fill(~(keep & window(q, k)), -1e9)
    ),
    "soft cap": lambda q, k, v, keep, bias: spelled_out(q, k, v, lambda s: (s / 2).tanh() * 2),
}


def operands(size=32, queries=50, keys=70):
    q, k, v = (torch.randn(2, 4, length, size) for length in (queries, keys, keys))
    keep = torch.arange(keys) >= torch.tensor([0, keys // 3])[:, None, None, None]
    return q, k, v, keep, torch.randn(1, 4, queries, keys)


def module_of(function):
    return Apply(lambda _, *inputs: function(*inputs))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_rewritten(spelling, dtype):
    model, inputs = module_of(SPELLINGS[spelling]), operands()
    result, expected = compiled(model, attention_dtype=dtype)(*inputs), model(*inputs)
    assert error(result, expected) < TOLERANCE[dtype]
    assert result.squeeze().stride() == expected.squeeze().stride()
    assert [site.format for site in rewritten(model, "attention")] == [dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("isa", ISAS)
def test_random_sizes_on_each_instruction_set(isa, dtype):
    choose, model = random.Random(0).choice, module_of(SPELLINGS["padding"])
    qcompile.compile(model, kernels=f"cpu_attention_{dtype}_{isa}", attention_dtype=dtype)
    for size in (16, 24, 80, 256):
        for queries in (2, 5, 49, 130):
            inputs = operands(size, queries, choose([3, 17, 64, 300, 600]))
            assert error(model(*inputs), SPELLINGS["padding"](*inputs)) < TOLERANCE[dtype]
    assert rewritten(model, "attention")[0].kernel.endswith(isa)


LEFT = {
    "dropout is active": lambda q, k, v, *_: sdpa(q, k, v, dropout_p=0.5),
    "returned": lambda q, k, v, *_: (weights := (q @ k.mT).softmax(-1), weights @ v),
    "pass through": lambda q, k, v, *_: spelled_out(q, k, v, torch.sin),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_the_kernel_cannot_do_stays_as_written(reason):
    model, inputs, results = module_of(LEFT[reason]), operands(), []
    for run in (compiled(model), model):
        torch.manual_seed(1)
        results.append(run(*inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    (site,) = qcompile.explain(model).sites
    assert site.kernel is None
    assert reason in site.reason


def test_a_row_with_no_key_gives_nan_where_softmax_does():
    def attend(q, k, v, keep, _):
        return spelled_out(q, k, v, lambda s: s.masked_fill(~(keep & window(q, k)), -math.inf))

    model, inputs = module_of(attend), operands()
    assert model(*inputs).isnan().any()
    assert torch.equal(compiled(model)(*inputs).isnan(), model(*inputs).isnan())


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("place", ["query", "key", "value", "bias"])
def test_a_nan_reaches_the_results_that_it_does_in_eager(isa, place):
    q, k, v, keep, bias = operands(queries=100, keys=600)
    {"query": q, "key": k, "value": v, "bias": bias}[place][0, 1, 21, 5] = torch.nan
    model, inputs = module_of(SPELLINGS["spelled out"]), (q, k, v, keep, bias)
    result = compiled(model, kernels=f"cpu_attention_int8_{isa}")(*inputs)
    assert torch.equal(result.isnan(), model(*inputs).isnan())


@pytest.mark.parametrize("isa", ISAS)
def test_softmaxs_weights_are_about_as_fine_as_bfloat16_over_its_whole_range(isa):
    """The keys are zero and each value is a unit vector, so a result shows a query's weights."""
    q, k = torch.randn(1, 1, 256, 32), torch.zeros(1, 1, 64, 32)
    bias = -torch.rand(256, 64) * torch.linspace(0.1, 80, 256)[:, None]
    run = compiled(module_of(sdpa), kernels=f"cpu_attention_int8_{isa}")
    errors = run(q, k, torch.eye(64)[None, None], bias) / bias.double().softmax(-1) - 1
    assert errors.abs().max() < 2**-6
    assert errors.square().mean().sqrt() < 2**-8


def test_padding_and_the_future_never_reach_a_result():
    q, k, v, keep, bias = operands(queries=70)
    padded, causal = (compiled(module_of(SPELLINGS[name])) for name in ("padding", "causal"))
    other = torch.where(keep.mT, k, 50 * k)
    assert torch.equal(padded(q, k, v, keep, bias), padded(q, other, v, keep, bias))
    other = torch.cat([k[:, :, :40], 50 * k[:, :, 40:]], 2)
    before, after = (causal(q, keys, v, keep, bias)[:, :, :40] for keys in (k, other))
    assert torch.equal(before, after)


LARGE_KEYS = {
    "a common offset": lambda k: k + 40 * torch.randn(k.shape[-1]),
    "an offset from some key on": lambda k: k + 40 * (torch.arange(70) > 9)[:, None],
}


@pytest.mark.parametrize(
    "spelling", ["causal", "padding", "bias", "window", "grouped", "one query", "filled"]
)
def test_large_keys_cost_no_accuracy_under_any_mask(spelling):
    q, k, v, keep, bias = operands()
    model = module_of(SPELLINGS[spelling])
    for enlarge in LARGE_KEYS.values():
        inputs = q, enlarge(k), v, keep, bias
        assert error(compiled(model)(*inputs), model(*inputs)) < TOLERANCE["int8"]
    assert [site.format for site in rewritten(model, "attention")] == ["int8"]


@pytest.mark.usefixtures("each_isa")
def test_a_query_gets_the_same_bits_whatever_precision_its_neighbours_need():
    q, k, v, keep, bias = operands(queries=70)
    model = module_of(SPELLINGS["causal"])
    loud = torch.rand(70) < 0.4
    mixed = torch.where(loud[:, None], 20 * q, q)
    quiet, result = (compiled(model)(x, k, v, keep, bias) for x in (q, mixed))
    assert torch.equal(result[:, :, ~loud], quiet[:, :, ~loud])
    expected = model(mixed, k, v, keep, bias)
    assert error(result[:, :, loud], expected[:, :, loud]) < 0.005


def test_large_products_under_a_soft_cap_cost_no_accuracy():
    q, k, v, keep, bias = operands()
    # The large channels of each side meet zeros, so the scores stay under the cap.
    q[..., 0], q[..., 1], k[..., 0], k[..., 1] = 100, 0, 0, 100
    model, inputs = module_of(SPELLINGS["soft cap"]), (q, k, v, keep, bias)
    assert error(compiled(model)(*inputs), model(*inputs)) < TOLERANCE["int8"]


KEYS = torch.arange(600)
GAPS = {
    "right padding": KEYS < 200,
    "a gap": (KEYS < 20) | (KEYS > 550),
    "the first keys and a window": (KEYS < 4) | ((KEYS - KEYS[450:, None]).abs() < 60),
}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("gap", GAPS)
def test_whole_panels_of_hidden_keys_are_never_read(isa, gap):
    q, k, v, _, _ = operands(queries=150, keys=600)
    keep = GAPS[gap].expand(150, 600)
    model = module_of(sdpa)
    expected = model(q, k, v, keep)
    unseen = ~F.pad(keep.any(0), (0, 8)).view(-1, 16).any(1).repeat_interleave(16)[:600]
    k[:, :, unseen], v[:, :, unseen] = torch.nan, torch.nan
    run = compiled(model, kernels=f"cpu_attention_int8_{isa}")
    assert error(run(q, k, v, GAPS[gap].view(-1, 600)), expected) < TOLERANCE["int8"]
