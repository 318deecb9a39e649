"""`explain` says so when work runs in float."""

import pytest
import torch
from support import Apply, as_written, compiled, mlp
from torch import nn

import qcompile


def test_convolutions_in_float_count_against_coverage_and_are_listed():
    def forward(m, x):
        return m.head(m.depthwise(m.stem(x).flatten(2)).mT)

    layers = {"stem": nn.Conv2d(12, 64, 3), "depthwise": nn.Conv1d(64, 64, 20, groups=64)}
    model = qcompile.compile(Apply(forward, **layers, head=nn.Linear(64, 128)))
    model(torch.randn(1, 12, 8, 8))
    report = qcompile.explain(model)
    assert report.coverage == 0.5
    assert [(site.name, site.format) for site in report.sites if site.kind == "convolution"] == [
        ("stem", "float"),
        ("depthwise", "float"),
    ]


def without_tracing(model, x):
    with torch.compiler.set_stance("eager_on_recompile"):
        model(x[0])


@pytest.mark.filterwarnings("ignore:qcompile leaves")
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (as_written, "force_eager"),
        (without_tracing, "eager_on_recompile"),
        (torch.enable_grad()(lambda model, x: model(x)), "needs gradients"),
        (torch.enable_grad()(lambda model, x: (model.train()(x), model.eval())), "training"),
    ],
)
def test_it_says_why_the_latest_call_ran_in_float(call, reason):
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    model(x)
    call(model, x)
    assert any("in float" in note and reason in note for note in qcompile.explain(model).notes)
    model(x)
    assert "in float" not in str(qcompile.explain(model))


def test_it_says_when_torch_compile_has_used_up_its_graphs():
    fast = compiled(Apply(lambda m, x: m.layers(x), layers=mlp()))
    with torch._dynamo.config.patch(recompile_limit=1):
        fast(torch.randn(64))
        fast(torch.randn(2, 64))
    assert "limit of graphs" in str(qcompile.explain(fast))
