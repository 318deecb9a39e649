"""A program is data: it survives JSON, is checked, repeats its layers, and runs in one call."""

import json
import os
import random
import signal
import sys
import threading

import pytest
import torch
import transformers
from support import Apply, compiled, error, programs, tiny
from test_fused_operators import spoiled
from torch import nn

import qcompile
from qcompile.export.operators.program import Constants, describe
from qcompile.formats import packing
from qcompile.formats.format import Layout
from qcompile.formats.int8 import INT8
from qcompile.kernels.cpu import phases
from qcompile.kernels.cpu.provider import NativeProvider, timings
from qcompile.program.checking import Checked
from qcompile.program.program import Program
from qcompile.program.provider import REFERENCE
from qcompile.program.records import from_plain, to_plain
from qcompile.program.repeats import Repeat
from qcompile.program.sizes import divide, evaluate, symbol
from qcompile.program.steps.step import Step
from qcompile.weights.layers import QuantizedEmbedding, QuantizedLinear

DECODER = {"num_key_value_heads": 2, "head_dim": 32, "use_cache": False}


@pytest.fixture
def calls(monkeypatch):
    """Each native call's program, constants, arguments and results."""
    seen, load = [], NativeProvider.load

    def recording_load(provider, program):
        def bind(constants):
            def run(*arguments):
                seen.append((program, constants, arguments, bound(*arguments)))
                return seen[-1][-1]

            bound = load(provider, program)(constants)
            return run

        return bind

    monkeypatch.setattr(NativeProvider, "load", recording_load)
    return seen


def moe_call(calls):
    model = tiny(transformers.MixtralForCausalLM, **DECODER, num_local_experts=4)
    ids, mask = torch.randint(256, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [2]])).long()
    qcompile.compile(model, activation_scheme="none", attention_dtype="float")(ids, mask)
    (call,) = calls
    return call


def convolution_call(calls):
    conv, norms = torch.nn.Conv2d, (torch.nn.BatchNorm2d(64), torch.nn.GroupNorm(2, 64))
    layers = conv(3, 32, 3, 2), torch.nn.MaxPool2d(2, 1, 1), conv(32, 64, (2, 3), padding=1), *norms
    model = torch.nn.Sequential(*layers, conv(64, 64, 3, groups=64)).eval()
    qcompile.compile(model, activation_scheme="none")(torch.randn(2, 3, 9, 12))
    return calls[-1]


def test_sizes_are_polynomials():
    a, b = symbol(0), symbol(1)
    assert (a + 1) * (a - 1) - a * a == -1
    assert evaluate(3 * a * b + 2 - b, [5, 7]) == 100
    assert divide(6 * a * b + 2 * a, 2 * a) == 3 * b + 1
    assert divide(6 * a * b + 2, 2 * a) is divide(3 * a, 2) is None
    assert divide(4 * b * (a * a - 1), b * (a + 1)) == 4 * a - 4
    assert divide(a * a + 1, a + 1) is None


@pytest.mark.parametrize(
    ("call", "weight"),
    [(moe_call, "model.layers.1.input_layernorm.weight"), (convolution_call, "3.running_var")],
)
def test_a_program_survives_json_and_its_reference_agrees(calls, call, weight):
    program, constants, arguments, (result,) = call(calls)
    read = from_plain(json.loads(json.dumps(to_plain(program))), Program)
    assert (read.symbols, read.values, read.body) == (program.symbols, program.values, program.body)
    assert Checked(read).check_sizes(tuple(arguments[0]))
    assert weight in [x.path for x in read.having("weight")]
    assert error(result, REFERENCE.load(read)(constants)(*arguments)[0]) < 1e-3


@pytest.mark.parametrize("call", [moe_call, convolution_call])
def test_no_damaged_program_reaches_native_code_unchecked(calls, call):
    """Under `make test-sanitizers`, reading out of bounds ends the process."""
    program, constants, (sizes, inputs, weights), (result,) = call(calls)
    blob, held = Constants(), []
    values = [*program.having("weight"), *program.having("constant")]
    for tensor, value in zip([*weights, *constants], values, strict=True):
        room = tensor.new_zeros(value.shape)
        room.flatten()[: tensor.numel()] = tensor.flatten()
        held.append(blob.offset_of(room, value))
    stored, bytes = json.loads(describe(program, held)), blob.joined(result.device)
    run = torch.ops.qcompile.program
    assert torch.equal(run(bytes, inputs, sizes, json.dumps(stored))[0], result)
    draw, refused = random.Random(0), 0
    for _ in range(150):
        part = draw.choice(["values", "body", "body", "body"])
        damaged = stored["program"] | {part: spoiled(draw, stored["program"][part])}
        try:
            run(bytes, inputs, sizes, json.dumps(stored | {"program": damaged}))
        except (ValueError, IndexError):
            refused += 1
    assert 75 < refused < 150


def test_every_kind_of_step_has_a_native_form_that_the_tests_reach(calls):
    moe_call(calls)
    convolution_call(calls)
    model = qcompile.compile(tiny(transformers.LlamaForCausalLM, num_hidden_layers=1))
    model.generate(torch.randint(256, (1, 5)), max_new_tokens=2)
    model(torch.randint(256, (1, 5)))
    table = packing.quantize_and_pack(torch.randn(16, 32), INT8), Layout(INT8, 16, 32)
    embedding = QuantizedEmbedding(*table, torch.nn.Embedding(16, 32))
    qcompile.compile(torch.nn.Sequential(embedding, QuantizedLinear(*table)))(torch.arange(3))
    kinds = {type(step) for program, *_ in calls for step in program.steps}
    assert kinds == set(Step.__subclasses__())


def python_calls(function):
    count = 0

    def note(_, event, __):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    function()
    sys.setprofile(None)
    return count


def test_depth_adds_passes_to_a_repeat_and_no_python():
    sizes, counts, ids = [], [], torch.randint(256, (2, 9))
    for layers in (3, 6):
        model = qcompile.compile(
            tiny(transformers.LlamaForCausalLM, **DECODER, num_hidden_layers=layers)
        )
        exported = qcompile.export(model, (ids,)).module()
        for _ in range(4):
            model(ids), exported(ids)
        (program,) = programs(model)
        (repeat,) = [part for part in program.body if isinstance(part, Repeat)]
        sizes.append((len(program.body), len(repeat.body), len(repeat.passes) - layers))
        counts.append([python_calls(lambda run=run: run(ids)) for run in (model, exported)])
    assert sizes[0] == sizes[1]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_threads_that_take_whole_sequences_give_the_same_bits(dynamic):
    def forward(m, ids, mask):
        hidden = m.encoder(ids, mask)[0]
        pooled = hidden[torch.arange(len(ids)), mask.sum(1) - 1]
        return hidden, m.head(pooled - pooled.mean(0))

    encoder = tiny(transformers.ModernBertModel, pad_token_id=0, local_attention=8)
    model, ids = (
        Apply(forward, encoder=encoder, head=nn.Linear(64, 64)),
        torch.randint(256, (8, 64)),
    )
    mask = (torch.arange(64) < torch.randint(9, 64, (8, 1))).long()
    fast, threads, results = compiled(model, dynamic), torch.get_num_threads(), []
    try:
        # Seven threads cannot share eight sequences evenly, and so share each step.
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(fast(ids, mask))
    finally:
        torch.set_num_threads(threads)
    assert all(
        torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True)
    )
    assert error(results[0][0], model(ids, mask)[0]) < 0.03
    program = programs(model)[-1]
    layers = max(
        phases.split(program, phases.count_sequences(program.steps)),
        key=lambda p: len(p.steps) * p.is_separable,
    )
    assert [type(step).__name__ for step in layers.steps].count("Attention") == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_call_before_its_last_step(threads):
    """Uninterrupted, the call would take minutes."""
    layer, before = nn.Linear(4096, 4096), torch.get_num_threads()
    model, x = qcompile.compile(nn.Sequential(*[layer] * 100).eval()), torch.randn(8192, 4096)
    torch.set_num_threads(threads)
    expected, log = model(x[:2].clone()), []
    # A process in the background starts with this signal ignored.
    token, handler = timings.set(log), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model(x)
        assert not log
        assert torch.equal(model(x[:2].clone()), expected)
    finally:
        timings.reset(token)
        signal.signal(signal.SIGINT, handler)
        torch.set_num_threads(before)


def test_the_report_names_what_lies_between_programs():
    model = Apply(
        lambda m, x: m.b(m.a(x.flip(0)).flip(1)).log(), a=nn.Linear(64, 64), b=nn.Linear(64, 64)
    )
    compiled(model)(torch.randn(3, 64))
    report = qcompile.explain(model)
    assert report.programs == report.to_dict()["programs"] == 2
    assert "2 native programs of 2 steps; between: flip; before: flip; after: log" in str(report)
