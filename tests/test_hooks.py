"""Hooks run as Python between graphs, so that none of them costs a trace of its own."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generation import LOGITS_ERROR, PROMPT, assert_alike, generate, llama, pair
from support import (
    FLOAT,
    INT8_ERROR,
    Apply,
    as_written,
    error,
    mlp,
    parameter,
    rewritten,
    serving,
    tiny,
)
from torch import nn
from torch.nn.utils import prune
from traces import no_trace, traces

import qcompile

IDS = torch.arange(9)[None]


def blocks(count=3):
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x)
        return x

    return Apply(forward, blocks=nn.ModuleList(mlp() for _ in range(count)))


def test_a_new_hook_in_each_request_traces_nothing():
    fast, eager = pair(tiny(transformers.BertModel, num_hidden_layers=3))
    fast(IDS)

    def request(model, layer, scale):
        place = model.encoder.layer[layer]
        with place.register_forward_hook(lambda _, inputs, output: scale * output):
            return model(IDS)[0]

    request(fast, 0, 1.0)
    with no_trace():
        for index in range(1, 7):
            results = (request(model, index % 3, 1 + index / 4) for model in (fast, eager))
            assert 0 < error(*results) < INT8_ERROR
        assert len(rewritten(fast, "attention")) == 3
        assert "hooks as Python" in str(qcompile.explain(fast))
        assert 0 < error(fast(IDS)[0], eager(IDS)[0]) < INT8_ERROR
    assert "hooks as Python" not in str(qcompile.explain(fast))


def test_like_parts_share_a_graph():
    model, x, before = qcompile.compile(blocks(6)), torch.randn(5, 64), traces()
    model.blocks[2].register_forward_hook(lambda *_: None)
    assert 0 < error(model(x), as_written(model, x)) < INT8_ERROR
    assert traces() - before == 1
    assert qcompile.explain(model).coverage == 1


def test_a_hook_that_records_costs_no_trace_per_token():
    (fast, eager), seen = pair(llama(), **FLOAT), []
    fast.model.layers[1].register_forward_hook(lambda _, inputs, output: seen.append(output))
    generate(fast, max_new_tokens=2)
    with no_trace():
        assert_alike(fast, eager, limit=1e-5)
    assert [output.shape[1] for output in seen] == [20, 1, 20, 1, 1, 1, 1, 1]
    assert (len(rewritten(fast)), len(rewritten(fast, "attention"))) == (15, 2)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_layers_with_a_cache_share_their_graphs_too(kv_cache_dtype):
    fast, eager = pair(
        llama(num_hidden_layers=4, initializer_range=0.05), kv_cache_dtype=kv_cache_dtype
    )
    fast.model.layers[1].register_forward_hook(lambda *_: None)
    before = traces()
    assert_alike(fast, eager)
    assert traces() - before <= 2
    assert len(rewritten(fast, "attention")) == 4


@pytest.mark.parametrize("use", ["another layer's place", "another method"])
def test_a_layer_that_does_more_with_its_cache_gets_all_of_it(use):
    class Attention(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, hidden_states, cache, **kwargs):
            if use == "another method":
                hidden_states = hidden_states * (1 + (cache.get_seq_length(0) > 20))
            return super().forward(hidden_states, cache=cache, **kwargs)

    model = llama()
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.__class__ = Attention
        layer.layer_idx = 1 - index if use == "another layer's place" else index
    fast, eager = pair(model, **FLOAT)
    fast.model.norm.register_forward_hook(lambda *_: None)
    assert_alike(fast, eager, limit=1e-5)


def test_a_hook_may_change_shapes_and_what_the_model_does_next():
    def forward(m, x):
        return m.sign * m.second(m.first(x))

    def shorten(_, inputs, output):
        model.sign = -1.0
        return output[: int(output.sum().abs()) % 3 + 1]

    model, x = Apply(forward, first=mlp(), second=mlp(), sign=1.0), torch.randn(5, 64)
    model.first.register_forward_hook(shorten)
    expected, model.sign = model(x), 1.0
    assert 0 < error(qcompile.compile(model)(x), expected) < INT8_ERROR


def test_a_hook_around_every_module_runs_as_python():
    model, x, seen = qcompile.compile(blocks()), torch.randn(5, 64), []
    expected = model(x)
    with no_trace():
        for _ in range(2):
            with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
                assert error(model(x), expected) < INT8_ERROR
    assert len(seen) == 2 * 13


def test_a_hooks_own_layers_stay_in_float():
    model, probe, seen = qcompile.compile(mlp()), nn.Linear(128, 64), []
    model[1].register_forward_hook(lambda _, inputs, output: seen.append((output, probe(output))))
    model(torch.randn(5, 64))
    assert torch.equal(seen[0][1], probe(seen[0][0]))
    assert qcompile.explain(model).coverage == 1


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x: nn.functional.linear(x, m.weight, bias=m.bias),
        lambda m, x: x @ m.weight.T,
        lambda m, x: torch.matmul(x, m.weight),
        lambda m, x: torch.addmm(m.bias, x.reshape(-1, 64), m.weight),
    ],
)
def test_products_in_the_python_around_a_hook_are_quantized(product):
    parts = {"weight": parameter(64, 64), "bias": parameter(64), "inner": nn.Identity()}
    model = qcompile.compile(Apply(lambda m, x: product(m, m.inner(x)), **parts))
    model.inner.register_forward_hook(lambda *_: None)
    with no_trace():
        for x in (torch.randn(64), torch.randn(3, 5, 64), torch.randn(64, 7).T):
            assert 0 < error(model(x), as_written(model, x)) < INT8_ERROR
        with torch.autocast("cpu"):
            result, expected = model(x), as_written(model, x)
        assert result.dtype == expected.dtype
        assert error(result, expected) < INT8_ERROR
        assert model(x[:0]).shape == (0, 64)
        with pytest.raises(RuntimeError):
            model(x.double())


def test_a_hook_that_is_trained_gets_eagers_gradients():
    model, x, gradients = blocks().requires_grad_(False), torch.randn(5, 64), []
    shift = parameter(64)
    model.blocks[1].register_forward_hook(lambda _, inputs, output: output + shift)
    for each in (copy.deepcopy(model), qcompile.compile(model)):
        with torch.enable_grad():
            gradients += torch.autograd.grad(each(x).square().sum(), shift)
    assert torch.equal(*gradients)


def test_a_hooked_call_leaves_nothing_behind_even_if_it_fails():
    model, x = qcompile.compile(blocks()), torch.randn(5, 64)
    attributes = [set(vars(part)) for part in model.modules()]

    def fail(*_):
        raise KeyError

    with model.blocks[1].register_forward_hook(fail), pytest.raises(KeyError):
        model(x)
    assert [set(vars(part)) for part in model.modules()] == attributes
    hook = weakref.ref(fail)
    del fail
    gc.collect()
    assert hook() is None


def test_hooks_come_and_go_while_other_threads_call():
    model, x = qcompile.compile(blocks()), torch.randn(5, 64)
    expected = model(x)

    @torch.no_grad()
    def request(index):
        with model.blocks[index % 3].register_forward_hook(lambda *_: None):
            return model(x)

    request(0)
    with serving(model, x), ThreadPoolExecutor(2) as pool:
        assert all(error(y, expected) < INT8_ERROR for y in pool.map(request, range(60)))


def test_transformers_own_hooks_stay_in_one_graph():
    model = llama(num_hidden_layers=1)
    expected = model(PROMPT, output_hidden_states=True).hidden_states[1]
    result = qcompile.compile(model)(PROMPT, output_hidden_states=True).hidden_states[1]
    assert 0 < error(result, expected) < LOGITS_ERROR
    assert "hooks as Python" not in str(qcompile.explain(model))


def test_a_graph_goes_with_a_hook_that_it_traced():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    for _ in range(3):
        prune.l1_unstructured(model[0], "bias", 0.5)
        assert 0 < error(model(x), as_written(model, x)) < INT8_ERROR
        prune.remove(model[0], "bias")
    model(x)
    gc.collect()
    assert qcompile.explain(model).graphs == 1
