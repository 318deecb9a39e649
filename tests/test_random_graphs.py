"""Random graphs with views, reuse and in-place operations keep eager's meaning."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import FLOAT, Apply, compiled, error, rewritten
from torch import nn


def heads(x):
    return x.unflatten(-1, (4, 16)).transpose(1, 2)


def attend(m, a, b):
    return F.scaled_dot_product_attention(heads(a), heads(b), heads(b)).transpose(1, 2).flatten(2)


# Each makes a [batch, tokens, 64] tensor from two, and may change or alias them.
OPERATIONS = [
    lambda m, a, b: m.layers[0](a),
    lambda m, a, b: m.layers[1](a) + b,
    lambda m, a, b: F.silu(m.layers[2](a)) * m.layers[3](a),
    lambda m, a, b: m.layers[3](m.norm(a)),
    lambda m, a, b: m.layers[1](a).add_(b),
    lambda m, a, b: m.norm(a),
    lambda m, a, b: a * torch.rsqrt(a.square().mean(-1, keepdim=True) + 0.1),
    lambda m, a, b: F.gelu(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a.view(-1, 64).view(a.shape),
    lambda m, a, b: a.transpose(0, 1).clone().transpose(0, 1).contiguous(),
    lambda m, a, b: a.clone(),
    lambda m, a, b: a.mul_(0.7),
    lambda m, a, b: a.add_(b.tanh()),
    lambda m, a, b: F.relu(a, inplace=True),
    lambda m, a, b: (a[:, 2].zero_(), b)[1],
    lambda m, a, b: (a[..., :32].neg_(), a)[1],
    lambda m, a, b: m.clip(a),
    lambda m, a, b: m.layers[2](m.dropout(a)),
    lambda m, a, b: (torch._dynamo.graph_break(), a)[1],
    lambda m, a, b: m.norm(a) + b,
    lambda m, a, b: a - a.mean(1, keepdim=True),
    lambda m, a, b: torch.cat([b[:, 3:], a[:, :3]], 1),
    lambda m, a, b: a[torch.arange(len(a)) - 1] * b.sigmoid(),
    lambda m, a, b: a.div_(a.abs().amax(-1, keepdim=True) + 1),
    attend,
]


def random_model(seed):
    choose = random.Random(seed)
    steps = [(OPERATIONS[0], 0, 0)]
    for count in range(2, 16):
        recent = range(max(count - 4, 0), count)
        steps.append((choose.choice(OPERATIONS), choose.choice(recent), choose.choice(recent)))
    returned = [1, *choose.sample(range(2, 15), 3), 15]

    # Dynamo gives up on a loop that has a graph break, so the steps are written out.
    lines = [f"v.append(steps[{i}][0](m, v[{a}], v[{b}]))" for i, (_, a, b) in enumerate(steps)]
    source = f"def forward(m, x): v = [x]; {'; '.join(lines)}; return [v[i] for i in {returned}]"
    exec(source, scope := {"steps": steps})
    modules = {
        "layers": nn.ModuleList(nn.Linear(64, 64) for _ in range(4)),
        "norm": nn.LayerNorm(64, eps=0.1),
        "clip": nn.Hardtanh(-0.5, 0.5, inplace=True),
        "dropout": nn.Dropout(0.2, inplace=True),
    }
    return Apply(scope["forward"], **modules).train()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [(FLOAT, 1e-5), ({"activation_scheme": "none"}, 0.03)],
    ids=["float", "native"],
)
@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_matches_eager(seed, options, tolerance):
    model, is_open = random_model(seed), seed % 4 == 0
    fast = compiled(model, is_open, **options)
    for x in [torch.randn(2, 8, 64), torch.randn(3, 11, 64)][: 1 + is_open]:
        results, expected = (outcome(run, x.clone()) for run in (fast, model))
        for result, wanted in zip(results, expected, strict=True):
            assert error(result, wanted) < tolerance or not (result.any() or wanted.any())
        aliases = [[a.is_set_to(b) for a in xs for b in xs] for xs in (results, expected)]
        assert aliases[0] == aliases[1]
    assert rewritten(model)


def outcome(run, x):
    torch.manual_seed(0)
    return [*run(x), x]


def test_repeated_work_is_done_once_unless_a_result_is_changed_or_returned():
    def forward(m, x):
        kept, twin, changed, overwritten = (x.tanh() for _ in range(4))
        changed[0] = 1
        masks = [torch.where(torch.arange(64) > 9, x, 0).sigmoid() for _ in range(3)]
        before = x.exp() * 2
        x.mul_(0.5)
        total = sum(masks) + changed + overwritten.add_(3) + x.tanh() + before + x.exp()
        return m.layer(total), kept, twin

    model, x = Apply(forward, layer=nn.Linear(64, 64)), torch.randn(2, 64)
    fast = compiled(model, **FLOAT)
    results = fast(x.clone())
    torch.testing.assert_close(results, model(x.clone()))
    assert not results[1].is_set_to(results[2])
    with torch.profiler.profile() as profile:
        fast(x)
    assert [event.name for event in profile.events()].count("aten::sigmoid") == 1
