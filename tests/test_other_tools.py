"""Tools that wrap, copy or trace a model treat a compiled one as they do the plain one."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers
from support import INT8_ERROR, Apply, compiled, error, mlp, rewritten, tiny
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import qcompile


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


def attributes(model):
    return [set(vars(part)) for part in model.modules()]


def is_quantized(result, expected):
    return 0 < error(result, expected) < INT8_ERROR


def repickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("hook_first", [True, False])
def test_a_hook_of_accelerate_comes_and_goes_in_any_order(accelerate, hook_first):
    class Negate(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    model, x = mlp(), torch.randn(5, 64)
    expected = model(x)
    steps = [lambda: accelerate.hooks.add_hook_to_module(model, Negate())]
    steps.insert(hook_first, lambda: qcompile.compile(model, weight_dtype="int4"))
    for step in steps:
        step()
    assert is_quantized(qcompile.compile(model)(x), -expected)
    assert is_quantized(copy.deepcopy(model)(x), -expected)
    accelerate.hooks.remove_hook_from_module(model)
    assert is_quantized(model(x), expected)
    accelerate.hooks.add_hook_to_module(model, Negate())
    assert torch.equal(qcompile.uncompile(model)(x), -expected)
    assert inspect.unwrap(model.forward).__func__ is nn.Sequential.forward
    accelerate.hooks.remove_hook_from_module(model)
    assert b"qcompile" not in pickle.dumps(model)


@pytest.mark.parametrize("offload_first", [True, False])
def test_offloaded_weights_stay_offloaded(accelerate, offload_first, tmp_path):
    model, x = mlp(), torch.randn(5, 64)
    expected = model(x)
    steps = [lambda: accelerate.disk_offload(model, tmp_path, torch.device("cpu"))]
    steps.insert(offload_first, lambda: qcompile.compile(model)(x))
    for step in steps:
        step()
    assert torch.equal(model(x), expected)
    assert all(weight.is_meta for weight in model.parameters())
    assert "accelerate offloads" in str(qcompile.explain(model))
    assert torch.equal(qcompile.uncompile(model)(x), expected)


def test_a_wrapper_of_forward_outlives_uncompile_and_then_gets_the_plain_model():
    model, x = mlp(), torch.randn(5, 64)
    expected, inner = model(x), qcompile.compile(model).forward
    model.forward = lambda value: 2 * inner(value)
    assert is_quantized(model(x), 2 * expected)
    assert torch.equal(qcompile.uncompile(model)(x), 2 * expected)


def test_an_instances_own_methods_are_called_and_put_back():
    model, ids, calls = tiny(transformers.LlamaForCausalLM, num_hidden_layers=1), [[3, 4, 5]], []

    def logged(name, method, *args, **kwargs):
        calls.append(name)
        return method(*args, **kwargs)

    names = "generate", "_prepare_cache_for_generation", "_get_logits_processor"
    own = {name: functools.partial(logged, name, getattr(model, name)) for name in names}
    vars(model).update(own)
    before = attributes(model)
    qcompile.compile(model).generate(torch.tensor(ids), max_new_tokens=1)
    assert set(calls) == set(names)
    assert rewritten(model)
    assert attributes(qcompile.uncompile(model)) == before
    assert {name: vars(model)[name] for name in names} == own


def test_a_shallow_copy_runs_its_own_layers_and_is_undone_on_its_own():
    model, x = mlp(), torch.randn(5, 64)
    first, expected = model[0](x), model(x)
    twin = copy.copy(qcompile.compile(model))
    twin._modules = {"0": model[0]}
    assert is_quantized(twin(x), first)
    assert torch.equal(qcompile.uncompile(twin)(x), first)
    assert is_quantized(model(x), expected)


def test_a_replica_runs_its_own_weights():
    layer = qcompile.compile(nn.Linear(64, 64).eval())
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(64, 64), None
    assert not replica(torch.randn(5, 64)).any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, repickle])
def test_a_copy_of_a_part_is_as_small_as_the_part_and_keeps_its_options(duplicate):
    model, x = nn.Sequential(mlp(), mlp(64, 4096)).eval(), torch.randn(5, 64)
    size = len(pickle.dumps(model[0]))
    qcompile.compile(model, skip="0.2")
    assert len(pickle.dumps(model[0])) < 1.1 * size
    for part in (duplicate(model[0]), (whole := duplicate(model))[0]):
        part(x)
        assert [site.name for site in rewritten(part)] == ["0"]
    assert whole[0][0].forward.root is whole


def test_a_part_does_not_keep_its_model_alive():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    model(x), model(x)
    part, rest = model[0], weakref.ref(model[2].weight)
    del model
    gc.collect()
    assert rest() is None
    assert is_quantized(part(x), x @ part.weight.T + part.bias)


TRACERS = {
    "jit.trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    # Its result shares the model's layers, which stay compiled.
    "fx": lambda model, x: qcompile.uncompile(copy.deepcopy(torch.fx.symbolic_trace(model))),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_another_tracer_sees_the_plain_model(tracer):
    model, x = nn.Sequential(mlp(), nn.ReLU()).eval(), torch.randn(5, 64)
    expected, before = model(x), qcompile.compile(model)(x)
    torch.testing.assert_close(TRACERS[tracer](model, x)(x), expected)
    assert torch.equal(model(x), before)


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return torch.tensor(counter.get_total_flops())


WATCHERS = {
    "dispatch mode": count_flops,
    "vmap": lambda model, x: torch.vmap(model)(x),
    "such as vmap": lambda model, x: torch.func.jacrev(model)(x[0]),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_call_under_a_mode_or_transform_runs_in_float_says_so_and_changes_nothing(watcher):
    model, x = mlp(), torch.randn(5, 64)
    expected, watched = model(x), WATCHERS[watcher](model, x)
    qcompile.compile(model)
    for _ in range(2):
        assert torch.equal(WATCHERS[watcher](model, x), watched)
        assert any("in float" in n and watcher in n for n in qcompile.explain(model).notes)
        assert is_quantized(model(x), expected)
        assert "in float" not in str(qcompile.explain(model))


@pytest.mark.parametrize("watcher", WATCHERS)
def test_torch_compile_outlives_a_call_under_a_mode_or_transform(watcher):
    model, x = Apply(lambda m, x: m.layers(x), layers=mlp()), torch.randn(5, 64)
    fast = compiled(model)
    before = fast(x)
    assert torch.equal(WATCHERS[watcher](fast, x), WATCHERS[watcher](model, x))
    assert torch.equal(fast(x), before)
    assert is_quantized(fast(x[0]), model(x[0]))
