"""The plugin inside a real vLLM, which finds it by its entry point."""

import pytest
import torch
import vllm
from engines import INT8_ERROR, engine, error, kernels, logits, tiny
from safetensors.torch import load_file
from vllm.platforms import current_platform

import qcompile
from qcompile.checkpoints.folder import CheckpointError
from qcompile.formats import packing, rounding

W8A8, W4A8 = {"w8a8"}, {"w4a8"}


def published(folder, architecture="llama", seed=0):
    model = tiny(architecture, seed)
    model.save_pretrained(folder)
    return model


def saved(folder, architecture="llama", **options):
    """Returns a float model with the values that were saved."""
    qcompile.save(qcompile.compile(tiny(architecture), **options), folder)
    return qcompile.load(folder).dequantize()


def model_of(llm):
    return llm.apply_model(lambda model: model)[0]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma", "mixtral", "qwen2_moe"])
def test_a_float_checkpoint_is_quantized_and_takes_a_trainers_weights(architecture, tmp_path):
    model = published(tmp_path / "old", architecture)
    trained = published(tmp_path / "new", architecture, seed=1)
    with engine(tmp_path / "old") as llm:
        assert 1e-3 < error(llm, model) < INT8_ERROR
        found = kernels(model_of(llm))
        assert len(found) >= 4
        assert all(formats == W8A8 for formats in found.values())
        assert found.keys() & {"lm_head", "embed_tokens"}
        assert ("experts" in found) == (architecture in ("mixtral", "qwen2_moe"))

        weights = load_file(tmp_path / "new/model.safetensors").items()
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        assert 1e-3 < error(llm, trained) < INT8_ERROR


def test_an_update_of_only_the_embedding_reaches_the_tied_output_layer(tmp_path):
    model = published(tmp_path)
    with engine(tmp_path) as llm:
        logits(llm)
        weights = [("model.embed_tokens.weight", model.lm_head.weight.data.normal_(std=0.05))]
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        assert error(llm, model) < INT8_ERROR


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "mixtral"])
def test_a_saved_model_keeps_its_bits(architecture, tmp_path):
    model = saved(tmp_path, architecture, weight_dtype="int4")
    with engine(tmp_path) as llm:
        # Rounding to 4 bits once more would give five times this.
        assert error(llm, model) < INT8_ERROR
        found = list(kernels(model_of(llm)).values())
        assert found == [W4A8] * (len(found) - 1) + [W8A8]
        before = logits(llm)
        llm.collective_rpc("reload_weights")
        assert torch.equal(logits(llm), before)


def test_a_saved_model_needs_no_flag_and_is_exact_in_bfloat16_too(tmp_path):
    model = saved(tmp_path, weight_dtype="int4")
    with engine(tmp_path, quantization=None, dtype="bfloat16") as llm:
        assert error(llm, model) < INT8_ERROR
        layer = model_of(llm).model.layers[1].self_attn.qkv_proj
        layout = layer.quant_method.packer.kernels[2].layout
        values = rounding.dequantize(packing.unpack(layer.packed_weight_2, layout))
        assert torch.equal(values, model.model.layers[1].self_attn.v_proj.weight)


def test_a_saved_model_that_lacks_a_layer_is_refused(tmp_path):
    saved(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('_layers": 2', '_layers": 3'))
    with pytest.raises(CheckpointError, match=r"layers\.2"), engine(tmp_path):
        pass


def test_variables_choose_the_format_and_the_layers(tmp_path, monkeypatch):
    model = published(tmp_path)
    monkeypatch.setenv("QCOMPILE_CPU_WEIGHT_DTYPE", "int4")
    monkeypatch.setenv("QCOMPILE_SKIP", "*.v_proj,*.mlp")
    with engine(tmp_path) as llm:
        assert kernels(model_of(llm)) == {"o_proj": W4A8, "lm_head": W8A8}
        assert error(llm, model) < 0.2


def test_when_disabled_even_a_saved_model_runs_in_float(tmp_path, monkeypatch):
    model = saved(tmp_path)
    monkeypatch.setenv("QCOMPILE_DISABLE", "1")
    with engine(tmp_path) as llm:
        assert not kernels(model_of(llm))
        assert error(llm, model) < 1e-4


def configured(folder):
    arguments = {"quantization": "qcompile", "dtype": "float32", "skip_tokenizer_init": True}
    return vllm.EngineArgs(str(folder), **arguments).create_engine_config()


def test_options_enter_the_key_of_vllms_cache(tmp_path, monkeypatch):
    published(tmp_path)
    first, second = configured(tmp_path).compute_hash(), configured(tmp_path).compute_hash()
    monkeypatch.setenv("QCOMPILE_ACTIVATION_SCHEME", "none")
    assert first == second != configured(tmp_path).compute_hash()


def test_another_device_is_refused_by_name(tmp_path, monkeypatch):
    published(tmp_path)
    settings = type(configured(tmp_path).quant_config)
    monkeypatch.setattr(current_platform, "is_cpu", lambda: False)
    monkeypatch.setattr(current_platform, "device_type", "cuda")
    with pytest.raises(ValueError, match="only for CPUs, and vLLM runs on cuda"):
        settings()


def test_a_compiled_model_runs_our_kernels_and_takes_new_weights(tmp_path):
    model = published(tmp_path / "old", "qwen2_moe")
    trained = published(tmp_path / "new", "qwen2_moe", seed=1)
    with engine(tmp_path / "old", enforce_eager=False) as llm:
        with torch.profiler.profile() as profile:
            assert error(llm, model) < INT8_ERROR
        names = {event.name for event in profile.events()}
        assert {"qcompile::joined_linear", "qcompile::quantized_experts"} <= names
        assert any("CompiledFxGraph" in name for name in names)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "new")})
        assert error(llm, trained) < INT8_ERROR


def test_two_processes_share_a_float_checkpoint(tmp_path):
    model = published(tmp_path, "qwen2_moe")
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        assert error(llm, model) < INT8_ERROR
        assert [found["experts"] for found in llm.apply_model(kernels)] == [W8A8] * 2


def test_two_processes_share_a_saved_model_and_its_experts(tmp_path):
    model = saved(tmp_path, "mixtral", weight_dtype="int4")
    with engine(tmp_path, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert error(llm, model) < INT8_ERROR
        expected = {"qkv_proj": W4A8, "o_proj": W8A8, "experts": W4A8, "lm_head": W8A8}
        assert llm.apply_model(kernels) == [expected] * 2
