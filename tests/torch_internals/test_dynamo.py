"""What qcompile assumes of torch's private interfaces."""

import torch
from support import Apply, mlp
from torch import nn

import qcompile
from qcompile.torch_internals import dynamo, graphs


def test_a_backend_can_tell_the_weights_and_the_running_module():
    model, seen = mlp(), {}

    def backend(graph, inputs):
        paths = map(graphs.input_path, graph.graph.find_nodes(op="placeholder"))
        seen["weights"] = {graphs.dotted(p) for p in paths if graphs.held_as(p)}
        seen["module"] = dynamo.running_module()
        return graph

    fast = torch.compile(model, backend=backend)
    fast(torch.randn(64))
    assert seen == {"weights": set(model.state_dict()), "module": model}
    assert dynamo.unwrap(fast) is model
    assert dynamo.is_torch_compiled(fast)
    assert not dynamo.is_torch_compiled(model)


def test_the_hooks_inside_a_model_are_listed():
    model = nn.Sequential(nn.ReLU())
    hook = model[0].register_forward_hook(print)
    assert dynamo.forward_hooks(model) == (hook.id,)


def test_torchs_own_layers_are_told_from_the_users():
    assert dynamo.is_torchs_own(nn.Linear(1, 1))
    assert not dynamo.is_torchs_own(Apply(print))


def test_the_gate_sees_only_misses():
    misses = []

    def gate(frame, compile_frame):
        if compile_frame().code is not None:
            misses.append(frame.f_code.co_name)

    double = dynamo.compile_with_gate(lambda x: 2 * x, lambda graph, _: graph, gate, len, 8, True)
    for shape in ((2, 2), (3, 5), (4,)):
        assert torch.equal(double(torch.ones(shape)), torch.full(shape, 2.0))
    assert misses == ["<lambda>"] * 2


def test_a_call_changes_no_setting_of_dynamo_that_other_threads_could_see():
    model, x = (
        qcompile.compile(Apply(lambda m, x: pause(m.layers(x)), layers=mlp())),
        torch.randn(5, 64),
    )
    seen = []

    @torch.compiler.disable
    def pause(y):
        seen.append(torch._dynamo.config.assume_static_by_default)
        return y

    model(x)
    assert seen == [True]
