"""An MoE's experts stay packed when they are loaded, saved and exported."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import as_written, error, tiny

import qcompile
from qcompile.weights.layers import QuantizedStack

IDS = torch.arange(3, 15)[None]
KINDS = {
    "MixtralForCausalLM": {},
    "GptOssForCausalLM": {"head_dim": 16},  # Transposed, with biases and a gate of its own.
    "NemotronHForCausalLM": {  # Without a gate.
        "layers_block_type": ["moe"], "moe_intermediate_size": 64, "n_routed_experts": 3,
        "moe_shared_expert_intermediate_size": 64,
    },
}  # fmt: skip


def moe(kind="MixtralForCausalLM", **settings):
    """With every expert chosen, no rounding can change the routing."""
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 2, "initializer_range": 0.1}
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3}
    model = tiny(getattr(transformers, kind), **sizes | experts | KINDS[kind] | settings)
    for name, weight in model.named_parameters():
        weight.normal_(std=0.1) if name.endswith("proj_bias") else None
    return model


def logits(model):
    return as_written(model, IDS, use_cache=False).logits


def stacks(model):
    return [module for module in model.modules() if isinstance(module, QuantizedStack)]


@pytest.mark.parametrize("kind", KINDS)
def test_float_experts_are_packed_as_they_load_and_save(tmp_path, kind):
    (model := moe(kind)).save_pretrained(tmp_path / "float")
    loaded = qcompile.load(tmp_path / "float")
    assert len(stacks(loaded)) == 2
    assert 0 < error(logits(loaded), logits(model)) < 0.04
    for source in (model, loaded):
        qcompile.save(source, tmp_path / "saved")
        assert torch.equal(logits(qcompile.load(tmp_path / "saved")), logits(loaded))
    expected = logits(loaded)
    assert error(logits(loaded.dequantize()), expected) < 0.04


def test_loaded_experts_compile_and_export_packed(tmp_path):
    qcompile.save(moe(), tmp_path)
    loaded = qcompile.load(tmp_path)
    result = loaded(IDS, use_cache=False).logits
    assert error(result, logits(loaded)) < 0.03
    assert qcompile.explain(loaded).coverage > 0.95
    program = qcompile.export(loaded, (IDS,), {"use_cache": False})
    assert not [x for x in program.state_dict.values() if x.dim() == 3]
    assert error(program.module()(IDS, use_cache=False).logits, result) < 0.01


def test_calibrated_experts_are_saved_with_their_bits(tmp_path):
    model = qcompile.calibrate(moe(), [torch.randint(256, (2, 32))])
    qcompile.save(model, tmp_path)
    (known, _) = model.model.layers[0].mlp.experts.qcompile_calibration.values()
    assert torch.equal(stacks(qcompile.load(tmp_path))[0].weight, known.packed)


def test_skipped_experts_stay_in_float_beside_packed_ones(tmp_path):
    (model := moe()).save_pretrained(tmp_path)
    loaded = qcompile.load(tmp_path, skip="*.experts.down_proj")
    assert len(stacks(loaded)) == 1
    assert error(logits(loaded), logits(model)) < 0.04


@pytest.mark.parametrize(
    ("targets", "packed"),
    [
        ({"target_modules": "all-linear"}, 0),
        ({"target_modules": ["q_proj", "down_proj"]}, 2),
        ({"target_modules": [], "target_parameters": ["experts.down_proj"]}, 1),
    ],
)
def test_peft_adapts_what_it_would_in_the_float_model(tmp_path, targets, packed):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **targets))

    (model := moe()).save_pretrained(tmp_path)
    ours, theirs = adapted(qcompile.load(tmp_path)), adapted(model)
    assert ours.get_nb_trainable_parameters()[0] == theirs.get_nb_trainable_parameters()[0]
    assert len(stacks(ours)) == packed
    assert error(logits(ours), logits(theirs)) < 0.04
    (merged := ours.merge_and_unload()).save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(qcompile.load(tmp_path / "merged")), logits(merged))


def to_fp8(folder, scale_name, scale_dtype):
    """Rounds a folder's experts in blocks of 128, and returns the model with those values."""
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    experts, values = [n for n in tensors if ".experts." in n and "bias" not in n], dict(tensors)
    for name in experts:
        *stack, rows, columns = tensors[name].shape
        scales = 2.0 ** torch.randint(-9, -6, (*stack, -(-rows // 128), -(-columns // 128)))
        spread = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :rows, :columns]
        tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        values[name] = tensors[name].float() * spread
        if scale_name is not None:
            tensors[scale_name(name)] = scales.to(scale_dtype)
    tensors = {name: x.clone() for name, x in tensors.items()}
    safetensors.torch.save_file({n: x.clone() for n, x in values.items()}, path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True)
    safetensors.torch.save_file(tensors, path)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(folder)
    return expected


@pytest.mark.parametrize(
    ("kind", "is_split", "scale_name", "scale_dtype"),
    [
        ("MixtralForCausalLM", True, "{}_scale_inv".format, torch.float32),
        ("MixtralForCausalLM", True, lambda name: f"{name[:-7]}.scale", torch.float8_e8m0fnu),
        ("MixtralForCausalLM", False, "{}_scale_inv".format, torch.bfloat16),
        ("GptOssForCausalLM", False, "{}_scale_inv".format, torch.float32),
    ],
)
def test_fp8_experts_keep_their_values(tmp_path, kind, is_split, scale_name, scale_dtype):
    model = moe(kind, hidden_size=256, intermediate_size=192)
    model.save_pretrained(tmp_path, save_original_format=is_split)
    expected = to_fp8(tmp_path, scale_name, scale_dtype)
    loaded = qcompile.load(tmp_path)
    assert len(stacks(loaded)) == 2
    torch.testing.assert_close(
        loaded.dequantize().state_dict(), expected.state_dict(), rtol=0, atol=0
    )


def test_fp8_experts_without_scales_are_refused(tmp_path):
    moe().save_pretrained(tmp_path)
    to_fp8(tmp_path, None, None)
    with pytest.raises(ValueError, match=r"experts\.0\.w1\.weight is .*e4m3fn, and has no scale"):
        qcompile.load(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    moe().save_pretrained(tmp_path)
    to_fp8(tmp_path, "{}_scale_inv".format, torch.float32)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    kept = {name: x.clone() for name, x in tensors.items() if ".1.w2." not in name}
    safetensors.torch.save_file(kept, path)
    with pytest.raises(ValueError, match=r"experts\.0\.w2\.weight has shape \[2, 64, 128\] as"):
        qcompile.load(tmp_path)
