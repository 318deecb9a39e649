"""`explain` and `audit`."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import Apply, compiled, error, mlp, tiny
from torch import nn
from transformers import BertModel, LlamaForCausalLM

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


def test_following_the_advice_mends_every_layer_and_keeps_what_was_skipped():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))).eval()
    for layer in model:
        layer.weight[1] = layer.weight[0]
        layer.weight[:, 0] = -layer.weight[:, 1]
    for layer in model[:-1]:
        layer.weight[:2] *= 1000
    x = torch.randn(16, 64)
    options = qcompile.audit(qcompile.compile(model, skip=["1"]), x).suggested_options
    assert sorted(options["skip"]) == ["1", "2", "3"]
    assert not qcompile.audit(qcompile.compile(model, **options), x).suggested_options


@pytest.mark.parametrize("advice", ["suggested_skip", "suggested_options"])
def test_following_the_advice_mends_attention(advice):
    # Values that cancel magnify a noise on the scores that is harmless elsewhere.
    # Without VNNI, shorter sequences are not rounded at all.
    q, k = torch.randn(2, 1, 2, 600, 64) / 200
    v = torch.tensor([1.0, -1.0]).repeat(1, 2, 64, 300).mT.contiguous()
    keep = torch.arange(600) // 2 == torch.arange(600)[:, None] // 2
    model = Apply(lambda _, *heads: F.scaled_dot_product_attention(*heads, keep))
    heads = q, 500 * torch.randn(64) + 200 * k, v
    expected = model(*heads)
    assert error(qcompile.compile(model)(*heads), expected) > 0.3
    report = qcompile.audit(model, *heads)
    options = report.suggested_options
    assert options == {"attention_dtype": "float"}
    options = {"skip": report.suggested_skip} if advice == "suggested_skip" else options
    assert error(qcompile.compile(model, **options)(*heads), expected) < 0.01


def test_audit_sees_the_caches_rounding_and_its_advice_mends_it():
    model = tiny(LlamaForCausalLM, num_hidden_layers=1, attention_bias=True)
    ids, attention = torch.arange(40)[None], model.model.layers[0].self_attn
    options = {"kv_cache_dtype": "fp8", "weight_dtype": "float", "attention_dtype": "float"}
    report = qcompile.audit(qcompile.compile(model, **options), ids)
    assert [0.01 < site.error < 0.05 for site in report.sites if site.kind == "attention"] == [True]
    assert not report.suggested_options
    # Under a scale of their own, such keys look ordinary until the queries meet them.
    attention.k_proj.bias.view(4, 16)[:, 7::8] = 5
    attention.q_proj.weight.mul_(200)
    report = qcompile.audit(model, ids)
    assert (report.suggested_options, report.suggested_skip) == ({"kv_cache_dtype": "auto"}, [])
    qcompile.compile(model, **options | report.suggested_options)
    assert not qcompile.audit(model, ids).suggested_options


def test_audit_measures_attention_and_leaves_the_model_as_it_was():
    model, ids = qcompile.compile(tiny(BertModel)), torch.arange(20)[None]
    before = model(ids)[0]
    report = qcompile.audit(model, ids)
    assert sum(site.kind == "attention" and 0 < site.error < 0.03 for site in report.sites) == 2
    assert torch.equal(model(ids)[0], before)
    assert all(site.error is None for site in qcompile.explain(model).sites)
