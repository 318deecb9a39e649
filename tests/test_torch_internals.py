"""What qcompile assumes of torch's private interfaces."""

import torch
from support import mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

from qcompile import torch_internals as internals


def test_a_mark_survives_reads_and_no_write():
    weight = torch.randn(4, 4)
    start = weight.data_ptr()
    assert internals.mark(weight)
    assert internals.address(weight[1]) == start + 16
    weight.sum()
    assert internals.is_marked(weight)
    weight.data[0] = 1
    assert not internals.is_marked(weight)
    assert weight.data_ptr() == start


def test_foreign_memory_can_be_marked_only_once_moved():
    weight = torch.frombuffer(bytearray(range(16)), dtype=torch.uint8)
    assert not internals.mark(weight)
    internals.move_to_own_memory(weight)
    assert internals.mark(weight)
    assert weight.tolist() == list(range(16))


def test_the_first_pass_of_reentrant_checkpointing_is_recognized():
    seen = [internals.will_be_recomputed()]
    with torch.inference_mode():
        seen.append(internals.will_be_recomputed())

    def body(x):
        seen.append(internals.will_be_recomputed())
        return 2 * x

    checkpoint(body, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert seen == [False, False, True]


def test_a_backend_can_tell_the_weights_and_the_running_module():
    model, seen = mlp(), {}

    def backend(graph, inputs):
        paths = map(internals.input_path, graph.graph.find_nodes(op="placeholder"))
        seen["weights"] = {internals.dotted(p) for p in paths if internals.is_model_tensor(p)}
        seen["module"] = internals.running_module()
        return graph

    fast = torch.compile(model, backend=backend)
    fast(torch.randn(64))
    assert seen == {"weights": set(model.state_dict()), "module": model}
    assert internals.unwrap(fast) is model
    assert internals.is_torch_compiled(fast)
    assert not internals.is_torch_compiled(model)


def test_a_new_hook_is_noticed():
    model, before = nn.Sequential(nn.ReLU()), internals.hooks_ever_added()
    hook = model[0].register_forward_hook(print)
    assert internals.hooks_ever_added() > before
    assert internals.forward_hooks(model) == (hook.id,)


def test_the_gate_sees_only_misses():
    misses = []

    def gate(frame, compile_frame):
        if compile_frame():
            misses.append(frame.f_code.co_name)

    double = internals.compile_with_gate(lambda x: 2 * x, lambda graph, _: graph, gate, 8, True)
    for shape in ((2, 2), (3, 5), (4,)):
        assert torch.equal(double(torch.ones(shape)), torch.full(shape, 2.0))
    assert misses == ["<lambda>"] * 2
