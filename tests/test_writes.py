"""Whatever torch says is a write is one, and what only looks like a layer stays as written."""

import pytest
import torch
import torch.nn.functional as F
from support import INT8_ERROR, Apply, compiled, error, rewritten
from torch import nn

import qcompile


@torch.library.custom_op("qcompile_tests::fill_second", mutates_args=["target"])
def fill_second(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source.flip(0))


WRITES = {
    "dropout module": lambda m, h: m.dropout(h),
    "positional flag": lambda m, h: F.alpha_dropout(h, 0.5, True, True),
    "after a like call": lambda m, h: [F.alpha_dropout(h, 0.5, True, x) for x in (False, True)],
    "hardtanh": lambda m, h: F.hardtanh(h, -0.1, 0.1, True),
    "out": lambda m, h: torch.mul(h.flip(0), 2, out=h),
    "foreach": lambda m, h: torch._foreach_mul_([h.clone(), h], -1),
    "setitem": lambda m, h: h.__setitem__(slice(4), 1),
    "running statistics": lambda m, h: F.batch_norm(9 + h.flip(0), h[0], h[1], training=True),
    "renormalized table": lambda m, h: F.embedding(torch.arange(9), h, max_norm=0.1),
    "renormalized bags": lambda m, h: F.embedding_bag(torch.arange(9)[None], h, max_norm=0.1),
    "second argument": lambda m, h: fill_second(h.neg(), h),
}


@pytest.mark.parametrize("write", WRITES)
def test_layers_do_not_share_an_input_across_a_write(write):
    def forward(m, x):
        hidden = x.tanh()
        before = m.a(hidden)
        WRITES[write](m, hidden)
        return before, m.b(hidden)

    layers = {"a": nn.Linear(64, 64), "b": nn.Linear(64, 64), "dropout": nn.Dropout(inplace=True)}
    model, x, results = Apply(forward, **layers).train(), torch.randn(9, 64), []
    for call in (compiled(model), model):
        torch.manual_seed(0)
        results.append(torch.cat(call(x)))
    assert error(model.b(x.tanh()), results[1][9:]) > 2 * INT8_ERROR
    assert error(*results) < INT8_ERROR
    assert len(rewritten(model)) == 2


@pytest.mark.parametrize("wrap", [compiled, qcompile.compile])
def test_a_matrix_in_a_buffer_stays_in_float(wrap):
    model, x = Apply(lambda m, x: (x @ m.bank, m.a(x)), a=nn.Linear(64, 64)), torch.randn(9, 64)
    model.register_buffer("bank", torch.randn(64, 128))
    torch.testing.assert_close(wrap(model)(x)[0], x @ model.bank)
    reasons = {site.name: site.reason for site in qcompile.explain(model).sites if not site.kernel}
    assert list(reasons) == ["bank"]
    assert "buffer" in reasons["bank"]
    torch.testing.assert_close(qcompile.export(model, (x,)).module()(x)[0], x @ model.bank)


@pytest.mark.parametrize("wrap", [compiled, qcompile.compile])
def test_each_call_of_a_nested_region_runs_its_own_weights_quantized(wrap):
    class Block(nn.Linear):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return x + super().forward(x).view(-1, 2, 32).flatten(1).relu()

    model, x = nn.Sequential(*(Block(64, 64) for _ in range(3))).eval(), torch.randn(9, 64)
    expected = model(x)
    assert 0 < error(wrap(model)(x), expected) < INT8_ERROR
    assert len(rewritten(model)) == 3
