"""`explain` and `audit`."""

import json

import torch
from support import Apply, compiled, mlp, tiny
from torch import nn
from transformers import BertModel

import qcompile


def test_repeated_layers_fold_into_one_line():
    model = tiny(BertModel)
    fast = compiled(model)
    fast(torch.arange(9)[None])
    report = qcompile.explain(fast)
    (line,) = (line for line in str(report).splitlines() if "intermediate" in line)
    assert line.split()[:2] == ["encoder.layer.*.intermediate.dense", "2"]
    assert "w8a8" in line
    assert "65.5 kB" in line
    assert (report.coverage, report.graphs) == (1, 1)
    assert json.loads(json.dumps(report.to_dict()))["config_hash"] == report.config_hash
    assert report == qcompile.explain(model)


def test_a_weight_that_no_graph_saw_counts_against_coverage():
    model = Apply(lambda m, x: m.used(x), used=nn.Linear(64, 64), unused=nn.Linear(64, 192))
    compiled(model)(torch.randn(5, 64))
    report = qcompile.explain(model)
    assert report.coverage == 0.25
    assert [(site.name, site.kernel is None) for site in report.sites] == [
        ("used", False),
        ("unused", True),
    ]
    assert "no graph has seen" in str(report)


def test_a_model_that_never_ran_says_so():
    assert "Call it first" in str(qcompile.explain(qcompile.compile(mlp())))


def test_audit_suggests_skipping_the_layer_that_loses_most():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))).eval()
    # Two huge channels that cancel in the next layer take all of that layer's precision.
    model[1].weight[:2] = 1000 * model[1].weight[0]
    model[2].weight[:, 0] = -model[2].weight[:, 1]
    report = qcompile.audit(model, torch.randn(16, 64))
    assert report.suggested_skip == ["2"]
    assert all(0 < site.error < 0.03 for site in report.sites if site.name != "2")
    assert "skip=['2']" in str(report)


def test_audit_measures_attention_and_leaves_the_model_as_it_was():
    model, ids = qcompile.compile(tiny(BertModel)), torch.arange(20)[None]
    before = model(ids)[0]
    report = qcompile.audit(model, ids)
    assert sum(site.kind == "attention" and 0 < site.error < 0.03 for site in report.sites) == 2
    assert torch.equal(model(ids)[0], before)
    assert all(site.error is None for site in qcompile.explain(model).sites)
