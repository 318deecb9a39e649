"""A repeated block is traced once, and every block that differs is still right."""

import copy
import types

import pytest
import torch
import transformers
from generation import WIDE, assert_alike, assert_quantized, llama, pair
from support import FLOAT, INT8_ERROR, Apply, as_written, error, rewritten, tiny
from torch import nn
from traces import needs_thrift

import qcompile

pytestmark = needs_thrift

DEPTH = 4


@pytest.fixture
def copies(monkeypatch):
    """The blocks whose nodes were copied rather than traced."""
    from qcompile.torch_internals.tracing.blocks import Blocks

    found, real = [], Blocks._copy

    def note(self, tx, template, block, *rest):
        result = real(self, tx, template, block, *rest)
        found.append(block.value)
        return result

    monkeypatch.setattr(Blocks, "_copy", note)
    return found


class Block(nn.Module):
    def __init__(self, step=None):
        super().__init__()
        self.norm, self.layer, self.act = nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()
        self.scale, self.step, self.table = 0.5, step, {"shift": 0.0}

    def forward(self, x, *rest):
        y = x + self.scale * self.act(self.layer(self.norm(x))) + self.table["shift"]
        return y if self.step is None else self.step(self, y, *rest)


def run_all(m, x):
    for block in m.blocks:
        x = block(x)
    return x


def stack(forward=run_all, step=None, **attributes):
    blocks = nn.ModuleList(Block(step) for _ in range(DEPTH))
    return Apply(lambda m, x: forward(m, 2 * x), blocks=blocks, **attributes)


def assert_exact(model, calls=1):
    eager, x = copy.deepcopy(model), torch.randn(2, 5, 64)
    qcompile.compile(model, **FLOAT)
    for _ in range(calls):
        assert error(model(x), eager(x)) < 1e-5


def test_one_layer_of_a_decoder_is_traced(copies):
    fast, eager = pair(llama(num_hidden_layers=3, initializer_range=0.05))
    assert torch.equal(*assert_alike(fast, eager))
    assert copies == list(fast.model.layers[1:])
    assert_quantized(fast)


def test_layers_with_a_window_and_a_dense_first_layer_are_told_apart(copies):
    kinds = ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
    model = tiny(
        transformers.Qwen3MoeForCausalLM, num_hidden_layers=5, mlp_only_layers=[0], num_experts=2,
        num_experts_per_tok=1, moe_intermediate_size=64, **WIDE,
    )  # fmt: skip
    windowed = tiny(
        transformers.Qwen2ForCausalLM, num_hidden_layers=5, layer_types=kinds, sliding_window=4,
        use_sliding_window=True, **WIDE,
    )  # fmt: skip
    # A window is in the mask, which is only an argument.
    for each, count in ((model, 3), (windowed, 4)):
        copies.clear()
        assert_alike(*pair(each, **FLOAT), limit=1e-4)
        assert len(copies) == count


def test_a_cache_that_the_model_makes_gets_each_layers_own_keys(copies):
    fast, eager = pair(llama(num_hidden_layers=3), **FLOAT)
    ours, theirs = (model(torch.arange(9)[None]).cache.layers for model in (fast, eager))
    assert len(copies) == 2
    assert all(error(a.keys, b.keys) < 1e-5 for a, b in zip(ours, theirs, strict=True))


def test_skip_reaches_a_copied_layer(copies):
    model, x = qcompile.compile(stack(), skip="blocks.2.layer"), torch.randn(2, 5, 64)
    assert 0 < error(model(x), as_written(model, x)) < INT8_ERROR
    assert len(copies) == DEPTH - 1
    assert [site.name for site in rewritten(model)] == [f"blocks.{i}.layer" for i in (0, 1, 3)]


class Negated(Block):
    def forward(self, x):
        return -super().forward(x)


DIFFERENCES = {
    "attribute": lambda block: setattr(block, "scale", 2.0),
    "item": lambda block: block.table.update(shift=1.0),
    "part": lambda block: setattr(block, "act", nn.Tanh()),
    "setting of a part": lambda block: setattr(block.norm, "eps", 1.0),
    "missing bias": lambda block: setattr(block.layer, "bias", None),
    "forward": lambda block: setattr(block.act, "forward", torch.sin),
    "class": lambda block: setattr(block, "__class__", Negated),
    "hook": lambda block: block.layer.register_forward_hook(lambda *call: -call[2]),
}


def test_a_copied_layer_that_changes_is_traced_anew():
    model, x = qcompile.compile(stack(), **FLOAT), torch.randn(2, 5, 64)
    for name, change in DIFFERENCES.items():
        before = model(x)
        change(model.blocks[2])
        expected = as_written(model, x)
        assert error(before, expected) > 1e-3, name
        assert error(model(x), expected) < 1e-5, name


def test_dynamos_own_guards_see_a_change_in_a_copied_layer(monkeypatch):
    monkeypatch.setattr(qcompile.frontend.tracing, "may_call_directly", lambda: False)
    model, x = qcompile.compile(stack(), **FLOAT), torch.randn(2, 5, 64)
    model(x)
    model.blocks[2].scale = 2.0
    assert error(model(x), as_written(model, x)) < 1e-5


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_copied_layers_weight_of_another_layout_is_traced_anew(monkeypatch, is_direct):
    monkeypatch.setattr(qcompile.frontend.tracing, "may_call_directly", lambda: is_direct)
    model, x = qcompile.compile(stack(), **FLOAT), torch.randn(2, 5, 64)
    model(x)
    model.blocks[2].norm.weight.data = torch.randn(64, 2)[:, 0]
    assert error(model(x), as_written(model, x)) < 1e-5


def test_the_operators_of_the_paged_cache_are_traced_for_one_layer(monkeypatch):
    from qcompile.torch_internals.tracing import layers

    found, real = [], layers._set_layer
    monkeypatch.setattr(layers, "_set_layer", lambda x, n: found.append(n) or real(x, n))
    assert_alike(*pair(llama(num_hidden_layers=3), **FLOAT), limit=1e-4)
    assert set(found) == {1, 2}


def count(_, x, state):
    state.depth += 1
    return x * state.depth


def append(_, x, seen):
    seen.append(x)
    return x + seen[len(seen) // 2]


def passing(make, between=lambda *_: None):
    def forward(m, x):
        state = make(m, x)
        for index, block in enumerate(m.blocks):
            between(state, block, index)
            x = block(x, state)
        return x

    return forward


class State:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def with_index(m, x):
    for index, block in enumerate(m.blocks):
        x = block(x, index)
    return x


def with_last(m):
    for block in m.blocks:
        block.neighbours = types.SimpleNamespace(last=m.blocks[-1])
    return m


def tied(m):
    m.blocks[2].layer.weight = m.blocks[1].layer.weight
    return m


def read_cache(block, x, cache):
    cache.update(x[:, None], x[:, None], block.index)
    return x * len(cache.layers)


def indexed(m):
    for index, block in enumerate(m.blocks):
        block.index = index
    return m


def with_weights_afterwards(m, x):
    y = run_all(m, x)
    weight = m.blocks[2].norm.weight
    weight.mul_(2)
    return m.blocks[2](y) * weight * isinstance(weight, nn.Parameter)


TANGLED = {
    "a copied block's weight that is used afterwards": lambda: stack(with_weights_afterwards),
    "a look into the cache": lambda: indexed(
        stack(passing(lambda m, x: transformers.DynamicCache()), read_cache)
    ),
    "a counter": lambda: stack(passing(lambda m, x: State(depth=0)), count),
    "a counter of the model's": lambda: stack(passing(lambda m, x: m.s), count, s=State(depth=0)),
    "a list": lambda: stack(passing(lambda m, x: []), append),
    "an index": lambda: stack(with_index, lambda _, x, index: x * (index + 1)),
    "a state set between blocks": lambda: stack(
        passing(lambda m, x: State(), lambda state, _, index: setattr(state, "depth", index + 1)),
        lambda _, x, state: x * state.depth,
    ),
    "a block set before its call": lambda: stack(
        passing(lambda m, x: None, lambda _, block, index: setattr(block, "scale", float(index))),
        lambda _, x, __: x,
    ),
    "the first input by two routes": lambda: stack(
        passing(lambda m, x: State(first=x)), lambda _, x, state: x + state.first
    ),
    "a test of identity": lambda: with_last(
        stack(step=lambda block, x: -x if block is block.neighbours.last else x)
    ),
    "a change in place": lambda: stack(step=lambda _, x: x.transpose_(0, 1).mul_(2)),
    "tied weights": lambda: tied(stack()),
}


@pytest.mark.parametrize("name", TANGLED)
def test_blocks_that_depend_on_each_other_follow_eager(name):
    assert_exact(TANGLED[name](), calls=2)


def test_a_write_reaches_a_copied_blocks_weight_through_another_tensor():
    def forward(m, x):
        norm = m.blocks[2].norm
        y, before = run_all(m, x), norm(x)
        m.alias.neg_()
        return y + before - norm(x)

    model, x = stack(forward), torch.randn(2, 5, 64)
    model.register_buffer("alias", model.blocks[2].norm.weight.detach())
    expected = model(x)
    model.alias.neg_()
    assert error(qcompile.compile(model, **FLOAT)(x), expected) < 1e-5


def test_an_assertion_on_a_tensors_value_stays_in_the_graph(copies):
    def forward(m, x):
        count = (x > 0).sum().item()
        torch._check(count > 0)
        return run_all(m, x)

    model, x = qcompile.compile(stack(forward), **FLOAT), torch.ones(2, 5, 64)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        model(x)
        assert len(copies) == DEPTH - 1
        with pytest.raises(RuntimeError, match="assertion"):
            model(-x)
