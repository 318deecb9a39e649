"""A warm call skips Dynamo's wrapper and most of its guards, and still misses no change."""

import gc
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import FLOAT, Apply, as_written, error, mlp, tiny
from torch import nn

import qcompile
from qcompile.frontend import shortcuts

SCALE = 1.0


class Slotted:
    __slots__ = ("scale",)


def stateful():
    """A model that depends on one thing of every kind, and a way to change each."""
    cell = 1.0

    def helper(x, factor=1.0):
        return x * factor

    class Layer(nn.Module):
        gain = 1.0

        def forward(self, x):
            scales = [
                SCALE,
                cell,
                self.gain,
                self.own,
                self.table["a"],
                len(self.table),
                *self.list,
            ]
            scales += [self.options.scale, self.slotted.scale, self.local.scale, len(self.set)]
            scales += [getattr(self.options, "absent", 1.0), 1 + self.training]
            scales += [1 + hasattr(self, "extra")]
            for scale in scales:
                x = x * scale
            return helper(self.inner(x)) + self.shift

    class Negated(nn.GELU):
        def forward(self, x):
            return -x

    def set_cell():
        nonlocal cell
        cell = 2.0

    m = Layer()
    m.inner, m.shift, m.own = mlp(), torch.zeros(64), 1.0
    m.table, m.list, m.set = {"a": 1.0}, [1.0], {1}
    m.options, m.slotted, m.local = types.SimpleNamespace(), Slotted(), threading.local()
    m.options.scale = m.slotted.scale = m.local.scale = 1.0
    hooked = nn.GELU()
    hooked.register_forward_hook(lambda _, inputs, output: 2 * output)
    return m.eval(), {
        "global": lambda: globals().update(SCALE=SCALE + 1),
        "closure": set_cell,
        "class attribute": lambda: setattr(Layer, "gain", 2.0),
        "attribute that hides the class's": lambda: setattr(m, "gain", 3.0),
        "attribute": lambda: setattr(m, "own", 0.5),
        "dict's value": lambda: m.table.update(a=0.5),
        "dict's size": lambda: m.table.update(b=1.0),
        "list's item": lambda: m.list.__setitem__(0, 0.5),
        "list's length": lambda: m.list.append(0.5),
        "set": lambda: m.set.add(2),
        "object": lambda: setattr(m.options, "scale", 0.5),
        "absent attribute": lambda: setattr(m.options, "absent", 0.5),
        "absent layer": lambda: setattr(m, "extra", nn.Identity()),
        "slot": lambda: setattr(m.slotted, "scale", 0.5),
        "thread-local": lambda: setattr(m.local, "scale", 2.0),
        "mode": m.train,
        "default": lambda: setattr(helper, "__defaults__", (2.0,)),
        "code": lambda: setattr(helper, "__code__", (lambda x, factor=1: -x * factor).__code__),
        "tensor": lambda: setattr(m, "shift", torch.ones(3, 1, 64)),
        "layer with a hook": lambda: m.inner.__setitem__(1, hooked),
        "hook": lambda: m.inner[2].register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        "class": lambda: setattr(hooked, "__class__", Negated),
        "forward": lambda: setattr(hooked, "forward", torch.tanh),
        "new layer": lambda: m.inner.append(nn.Tanh()),
        "weight's shape": lambda: setattr(m.inner[2].bias, "data", torch.ones(1)),
    }


def python_calls(function):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def is_quick(function):
    """Neither Dynamo's wrapper nor a walk of all its guards."""
    return not {"compile_wrapper", "fits"} & set(python_calls(function))


def test_a_warm_call_sees_every_kind_of_change():
    (model, changes), x = stateful(), torch.randn(5, 64)
    qcompile.compile(model, **FLOAT)
    for name, change in changes.items():
        model(x)
        before = model(x)
        assert is_quick(lambda: model(x)), name
        change()
        result, expected = model(x), as_written(model, x)
        assert error(before, expected) > 1e-3, name
        assert error(result, expected) < 1e-5, name


def test_changes_that_no_graph_depends_on_keep_the_shortcut():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    model.calls = 0
    model(x)
    model.calls += 1
    model.train().eval()
    model[0].weight = nn.Parameter(torch.randn(128, 64) / 8)
    assert is_quick(lambda: model(x))
    assert 0 < error(model(x), as_written(model, x)) < 0.03


def test_a_root_hook_or_another_thread_changes_the_model_during_generate():
    def tokens(wrap):
        torch.manual_seed(0)
        model, push = tiny(transformers.LlamaForCausalLM, num_hidden_layers=1), torch.randn(64)
        state = types.SimpleNamespace(steps=0, is_on=False)

        def count(*_):
            state.steps += 1
            with ThreadPoolExecutor(1) as pool:
                pool.submit(setattr, state, "is_on", state.steps >= 6).result()

        model.register_forward_hook(count)
        model.model.norm.register_forward_hook(lambda *call: call[2] + 9 * push * state.is_on)
        return wrap(model).generate(torch.tensor([[5, 6]]), min_new_tokens=9, max_new_tokens=9)

    assert torch.equal(tokens(lambda model: qcompile.compile(model, **FLOAT)), tokens(lambda m: m))


def test_a_change_shows_at_once_while_other_threads_call():
    model = qcompile.compile(Apply(lambda m, x: m.sign * m.layers(x), layers=mlp(), sign=1.0))
    x, done = torch.randn(5, 64), threading.Event()
    expected = model(x)

    @torch.no_grad()
    def serve():
        while not done.is_set():
            assert torch.equal(model(x).abs(), expected.abs())

    model.sign = -1.0
    model(x)
    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve) for _ in range(3)]
        try:
            for sign in (1.0, -1.0) * 50:
                model.sign = sign
                assert torch.equal(model(x), sign * expected)
        finally:
            done.set()
        for server in servers:
            server.result()


def test_the_python_calls_before_the_graph_do_not_grow_with_depth():
    def calls(layers):
        model = qcompile.compile(tiny(transformers.BertModel, num_hidden_layers=layers))
        model(ids := torch.arange(9)[None])
        model(ids)
        assert is_quick(lambda: model(ids))
        return python_calls(lambda: model(ids)).index("BertModel")

    assert calls(1) == calls(3)


def test_a_warm_call_obeys_the_threads_modes():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    expected = model(x)
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16
    with torch.enable_grad():
        assert model(x).requires_grad
    with torch.inference_mode():
        assert model(x).is_inference()
    with torch.compiler.set_stance(force_backend="eager"):
        assert torch.equal(model(x), as_written(model, x))
    assert is_quick(lambda: model(x))
    assert torch.equal(model(x), expected)
    torch.compiler.reset()
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError):
        model(x)


def test_one_tensor_given_twice_is_told_from_two():
    def forward(m, a, b):
        return m.layers(a.add_(1) + b) + m.kept

    model = Apply(forward, layers=mlp(), kept=torch.zeros(5, 64))
    plain = Apply(forward, layers=model.layers, kept=torch.zeros(5, 64))
    qcompile.compile(model, **FLOAT)
    for pick in (lambda m, a, b: (a, b), lambda m, a, b: (a, a), lambda m, a, b: (m.kept, b)) * 2:
        result = model(*pick(model, torch.ones(5, 64), torch.ones(5, 64)))
        assert error(result, as_written(plain, *pick(plain, *torch.ones(2, 5, 64)))) < 1e-5


def test_a_graph_that_raises_leaves_no_autocast_behind():
    def forward(m, x, rows):
        with torch.autocast("cpu"):
            return m.layers(x)[rows]

    model, x = qcompile.compile(Apply(forward, layers=mlp())), torch.randn(5, 64)
    model(x, torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        model(x, torch.tensor([0, 9]))
    assert not torch.is_autocast_enabled("cpu")


def test_a_replaced_weight_or_layer_is_freed():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    model(x), model(x[0])
    old = weakref.ref(model[0].weight), weakref.ref(model[2])
    model[0].weight, model[2] = nn.Parameter(torch.randn(128, 64)), nn.Linear(128, 64)
    gc.collect()
    assert old[0]() is None
    model(x)
    gc.collect()
    assert old[1]() is None


def test_without_the_native_module_dynamos_guards_decide(monkeypatch):
    monkeypatch.setattr(shortcuts, "_native_sweep", lambda: None)
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    before = model(x)
    assert "compile_wrapper" not in python_calls(lambda: model(x))
    model[2].register_forward_hook(lambda _, inputs, output: -output)
    assert torch.equal(model(x), -before)
