import json
from pathlib import Path

import pytest
import torch
import transformers
from support import Apply, error, mlp, run_python, tiny
from torch import nn
from torch.export import Dim

import qcompile
from qcompile.export.operators.program import StoredProgram
from qcompile.program.records import from_plain

MODELS = {
    "BertModel": {},
    "LlamaForCausalLM": {"num_key_value_heads": 2, "head_dim": 32, "use_cache": False},
    "GPT2LMHeadModel": {"use_cache": False},
}


def inputs(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(256, (batch, length)), "attention_mask": mask}


def own_calls(program):
    return [node for node in program.graph.nodes if str(node.target).startswith("qcompile.")]


@pytest.mark.parametrize("name", MODELS)
def test_a_program_has_no_float_matrix_and_takes_other_shapes(name):
    model = tiny(getattr(transformers, name), **MODELS[name], tie_word_embeddings=False)
    program = qcompile.export(model, (), inputs(1, 9))
    (call,) = own_calls(program)
    stored = from_plain(json.loads(call.args[3]), StoredProgram).program
    assert [type(step).__name__ for step in stored.steps].count("Attention") == 2
    held = [value for value in stored.having("constant") if value.dtype.is_floating_point]
    floats = [value.path for value in held if len(value.shape) > 1]
    floats += [n for n, x in program.state_dict.items() if x.dim() > 1 and x.is_floating_point()]
    assert all("emb" in name or "wte" in name or "wpe" in name for name in floats)
    for batch in (inputs(1, 9), inputs(3, 40)):
        result, expected = program.module()(**batch), model(**batch)
        assert list(result) == list(expected)
        assert 0 < error(result[0], expected[0]) < 0.04


@pytest.mark.parametrize("weight_dtype", ["int8", "int4", "fp8"])
def test_a_program_gives_the_compiled_models_bits(weight_dtype):
    model, x = qcompile.compile(mlp(), weight_dtype=weight_dtype), torch.randn(7, 64)
    program = qcompile.export(model, (x[:3],), dynamic_shapes=[{0: Dim("tokens", max=64)}])
    assert torch.equal(program.module()(x), model(x))


def test_calibration_skip_and_loaded_weights_carry_over(tmp_path):
    model = tiny(transformers.LlamaForCausalLM, **MODELS["LlamaForCausalLM"])
    batch = inputs(4, 32)
    qcompile.calibrate(model, [batch], skip=["*.self_attn"])
    qcompile.save(model, tmp_path)
    for source in (model, qcompile.load(tmp_path)):
        result = qcompile.export(source, (), batch).module()(**batch).logits
        assert error(result, model(**batch).logits) < 0.005


def test_later_training_leaves_a_program_as_it_was():
    model, x = mlp(), torch.randn(7, 64)
    run = qcompile.export(model, (x,)).module()
    before = run(x)
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(run(x), before)


@pytest.mark.parametrize("setup", ["", "sys.modules['qcompile.kernels.cpu._native'] = None"])
def test_it_runs_without_the_models_code_on_another_instruction_set(tmp_path, setup):
    model, batch = tiny(transformers.BertModel), inputs(2, 9)
    torch.export.save(qcompile.export(model, (), batch), tmp_path / "model.pt2")
    torch.save((batch, model(**batch).last_hidden_state), tmp_path / "data.pt")
    code = f"""
        import sys
        sys.modules["transformers"] = None
        {setup}
        import qcompile, torch
        batch, expected = torch.load(sys.argv[1] + "/data.pt")
        result = torch.export.load(sys.argv[1] + "/model.pt2").module()(**batch).last_hidden_state
        print(float((result - expected).norm() / expected.norm()))
    """
    assert 0 < float(run_python(code, tmp_path, QCOMPILE_ISA="portable")) < 0.03


def operator_call():
    """The operator call of a small transformer, with real arguments."""
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "qcompile":
                calls.append(args)
            return function(*args, **kwargs or {})

    model = tiny(transformers.LlamaForCausalLM, **MODELS["LlamaForCausalLM"])
    run = qcompile.export(model, (), batch := inputs(2, 9)).module()
    with Recorder():
        run(**batch)
    (call,) = calls
    return call


def test_the_operator_passes_opcheck_and_refuses_any_tensor_that_does_not_fit():
    constants, tensors, sizes, description = call = operator_call()
    program = torch.ops.qcompile.program.default
    torch.library.opcheck(program, call)
    for position, x in enumerate(tensors):
        for wrong in (x[..., :0], torch.stack([x] * 3, -1), x.double()):
            with pytest.raises(ValueError, match="an input must be"):
                program(
                    constants, [*tensors[:position], wrong, *tensors[position + 1 :]], *call[2:]
                )
    with pytest.raises(ValueError, match="the constants lack"):
        program(constants[:-64], *call[1:])
    with pytest.raises(ValueError, match="inputs and sizes"):
        program(constants, tensors, sizes[1:], description)
    with pytest.raises(ValueError, match="version 3 needs a newer qcompile"):
        program(*call[:3], description.replace('"version":2', '"version":3'))


def test_an_exported_model_takes_an_empty_batch_and_names_an_unknown_token():
    model = tiny(transformers.LlamaForCausalLM, **MODELS["LlamaForCausalLM"])
    run = qcompile.export(model, (torch.randint(256, (2, 9)),)).module()
    with pytest.raises(IndexError, match="256 is out of bounds"):
        run(torch.full((2, 9), 256))
    run = qcompile.export(mlp(), (torch.randn(2, 9, 64),)).module()
    assert run(torch.randn(0, 9, 64)).shape == (0, 9, 64)


def test_a_batch_that_the_model_fixes_at_one_is_still_one_program():
    model = tiny(transformers.LlamaForCausalLM, **MODELS["LlamaForCausalLM"])
    program, ids = qcompile.export(model, (torch.arange(9)[None],)), torch.arange(20)[None]
    assert len(own_calls(program)) == 1
    assert 0 < error(program.module()(ids).logits, model(ids).logits) < 0.04
    with pytest.raises((AssertionError, ValueError), match=r"== 1|an input must be"):
        program.module()(ids.view(2, 10))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_program_of_each_version_runs(version):
    folder = Path(__file__).with_name("saved") / f"version-{version}-program"
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    run = torch.export.load(folder / "model.pt2").module()
    assert error(run(torch.arange(3, 7)[None]).logits[0, -1], expected) < 0.02


def test_a_graph_that_cannot_be_rewritten_is_refused():
    model = Apply(lambda m, x: m.layer(x).t_(), layer=nn.Linear(64, 64))
    with pytest.raises(ValueError, match="shape in place"):
        qcompile.export(model, (torch.randn(3, 64),))
