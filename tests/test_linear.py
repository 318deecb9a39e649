"""Linear layers through `torch.compile`: spellings, shapes, dtypes and unusual values."""

import pytest
import torch
import torch.nn.functional as F
from support import INT8_ERROR, Apply, compiled, error, mlp, parameter, programs, rewritten
from torch import nn

import qcompile

SPELLINGS = {
    "F.linear": lambda m, x: F.linear(x, m.w, m.b),
    "addmm": lambda m, x: torch.addmm(m.b, x.view(-1, 64), m.transposed).view(2, 5, 96),
    "addmm with a matrix": lambda m, x: torch.addmm(m.w[:10, :1], x.view(-1, 64), m.transposed),
    "x @ w.T": lambda m, x: x @ m.w.T + m.b,
    "x @ w": lambda m, x: x @ m.transposed,
    "matmul": lambda m, x: torch.matmul(x, m.w.transpose(0, 1)),
    "einsum": lambda m, x: torch.einsum("btk,nk->btn", x, m.w),
    "einsum, weight first": lambda m, x: torch.einsum("kn,...k->...n", m.transposed, x),
    "some rows of a weight": lambda m, x: F.linear(x, m.w[16:80]),
    "a cast weight": lambda m, x: F.linear(x.bfloat16(), m.w.to(torch.bfloat16)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_rewritten(spelling):
    weights = {"w": parameter(96, 64), "transposed": parameter(64, 96), "b": parameter(96)}
    model, x = Apply(SPELLINGS[spelling], **weights), torch.randn(2, 5, 64)
    assert 0 < error(compiled(model)(x), model(x)) < INT8_ERROR
    assert len(rewritten(model)) == 1


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_multihead_attention_is_opened(batch_first, need_weights, dynamic):
    def attend(m, x, padding):
        return m.attention(x, x, x, key_padding_mask=padding, need_weights=need_weights)

    model = Apply(attend, attention=nn.MultiheadAttention(64, 4, batch_first=batch_first))
    x, padding = torch.randn(6, 6, 64), torch.arange(6) >= torch.tensor([[6], [3]]).repeat(3, 1)
    results = compiled(model, dynamic)(x, padding)
    for result, expected in zip(results, model(x, padding), strict=True):
        assert result is expected is None or error(result, expected) < INT8_ERROR
    assert qcompile.explain(model).coverage == 1
    assert len(rewritten(model, "attention")) == (0 if need_weights else 1)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_layer_is_opened(batch_first, norm_first):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=batch_first, norm_first=norm_first)
    x = torch.randn(3, 9, 64)
    assert error(compiled(layer.eval())(x), layer(x)) < INT8_ERROR
    assert qcompile.explain(layer).coverage == 1
    assert len(rewritten(layer, "attention")) == 1


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 100), (3, 4097), (100, 17), (100, 100), (4097, 100), (100, 4097)]
)
def test_any_size_of_layer_is_right(inputs, outputs):
    layer, x = nn.Linear(inputs, outputs), torch.randn(7, inputs)
    assert error(compiled(layer)(x), layer(x)) < INT8_ERROR
    assert len(rewritten(layer)) == (min(inputs, outputs) >= 100)


def test_a_transposed_residual_stream_fuses_and_a_returned_one_keeps_its_strides():
    def forward(m, x):
        x = x.mT
        for _ in range(3):
            x = x + m.layer(m.norm(x))
        return m.norm(x), x if m.returns else None

    for returns, additions in ((False, 1), (True, 3)):
        model = Apply(forward, layer=nn.Linear(64, 64), norm=nn.LayerNorm(64), returns=returns)
        fast, x = compiled(model), torch.randn(2, 64, 9)
        result, expected = fast(x), model(x)
        assert error(result[0], expected[0]) < INT8_ERROR
        assert not returns or result[1].stride() == expected[1].stride()
        (program,) = programs(model)
        assert [getattr(step, "operation", "") for step in program.steps].count("add") == additions


def test_a_small_head_stays_in_float_with_its_reason():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    compiled(model)(torch.randn(3, 64))
    head = qcompile.explain(model).sites[1]
    assert (head.name, head.kernel) == ("1", None)
    assert "too small" in head.reason


INPUTS = {
    "1-D": lambda: torch.randn(64),
    "5-D": lambda: torch.randn(2, 1, 3, 2, 64),
    "empty": lambda: torch.randn(0, 64),
    "empty inside": lambda: torch.randn(3, 0, 64),
    "transposed": lambda: torch.randn(64, 9).T,
    "permuted": lambda: torch.randn(3, 5, 64).transpose(0, 1),
    "sliced": lambda: torch.randn(9, 200)[::2, 3:131:2],
    "expanded": lambda: torch.randn(1, 64).expand(4, 3, 64),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_any_layout_of_input_gives_eagers_layout(kind):
    model, x = mlp(), INPUTS[kind]()
    result, expected = compiled(model)(x), model(x)
    assert result.shape == expected.shape
    assert not x.numel() or result.stride() == expected.stride()
    assert not x.numel() or 0 < error(result, expected) < INT8_ERROR


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_eagers_dtype(dtype, autocast):
    model, x = mlp(), torch.randn(5, 64)
    expected = model(x)
    if not autocast:
        model, x = model.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        result = compiled(model)(x)
    assert result.dtype is dtype
    assert error(result, expected) < INT8_ERROR
    assert len(rewritten(model)) == 2


def test_float64_is_left_as_written():
    model, x = mlp().double(), torch.randn(5, 64, dtype=torch.float64)
    assert torch.equal(compiled(model)(x), model(x))
    assert "float64" in qcompile.explain(model).sites[0].reason


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_values_and_zeros_stay_right(scale):
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(4, 64) * scale
    layer.weight[3], x[1] = 0, 0
    result = compiled(layer)(x)
    assert error(result, layer(x)) < INT8_ERROR
    assert not result[1].any()
    assert not result[:, 3].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(value):
    fast, x = compiled(mlp()), torch.randn(9, 64)
    clean = fast(x)
    x[4, 7] = value
    result, others = fast(x), torch.arange(9) != 4
    assert not result[4].isfinite().any()
    assert torch.equal(result[others], clean[others])


def test_a_row_has_the_same_bits_in_any_batch_and_thread_count():
    fast, x = compiled(mlp(256, 512), dynamic=True), torch.randn(300, 256)
    x[::7, 5] *= 100
    together, threads = fast(x), torch.get_num_threads()
    try:
        for count, rows in ((1, 1), (3, 1), (2, 13), (3, 300)):
            torch.set_num_threads(count)
            assert torch.equal(fast(x[:rows].clone()), together[:rows])
    finally:
        torch.set_num_threads(threads)


def test_a_kept_output_is_unchanged_by_the_next_call():
    fast = compiled(mlp())
    kept = fast(torch.randn(5, 64))
    copy = kept.clone()
    fast(torch.randn(5, 64))
    assert torch.equal(kept, copy)


def test_weight_only_rounds_less():
    layer, x = nn.Linear(256, 256), torch.randn(64, 256)
    both = error(compiled(layer)(x), layer(x))
    assert error(compiled(layer, activation_scheme="none")(x), layer(x)) < 0.8 * both
    assert rewritten(layer)[0].format == "w8a16"


def test_many_lengths_take_no_graph_each():
    model = mlp()
    fast = compiled(model)
    for length in range(2, 42):
        x = torch.randn(2 + length % 3, length, 64)
        assert error(fast(x), model(x)) < INT8_ERROR
    assert qcompile.explain(model).graphs <= 2


def test_offsets_are_64_bits():
    layer = nn.Linear(32, 4096).bfloat16()
    x = torch.randn(2**18 + 8, 32, dtype=torch.bfloat16)
    result = compiled(layer)(x)
    assert result.nbytes > 2**31
    assert error(result[-8:], layer(x[-8:])) < INT8_ERROR
