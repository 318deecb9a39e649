"""Checkpoints packed by the libraries that own their formats."""

import copy
import json
from types import SimpleNamespace

import compressed_tensors as ct
import pytest
import safetensors.torch
import torch
import transformers
from foreign import IDS, assert_loads_as, linears, llama, on_grid, write
from support import error, tiny

import qcompile

pytestmark = pytest.mark.usefixtures("owners")


@pytest.mark.parametrize(
    ("group_size", "written", "file"),
    [
        (32, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, None),
        (
            128,
            {"quant_method": " AWQ", "bits": "4", "group_size": 128.0, "zero_point": "True"},
            None,
        ),
        (32, {"w_bit": 4, "q_group_size": "32", "version": None}, "quant_config.json"),
    ],
)
def test_awq(tmp_path, group_size, written, file):
    from awq.modules.linear import gemm

    def pack(layer):
        scales, zeros = on_grid(layer, 4, torch.arange(layer.in_features) // group_size)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, group_size, False, scales.T, zeros.T)
        weight = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size)
        return packed.state_dict(), weight.T

    write(tmp_path, model := llama(), pack, written, file)
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize(
    ("bits", "group_size", "layout", "act_order"),
    [
        (4, 128, "gptq", False),
        (4, 32, "gptq", True),
        (4, -1, "gptq_v2", False),
        (8, 64, "gptq", False),
        (8, 128, "gptq_v2", True),
    ],
)
def test_gptq(tmp_path, bits, group_size, layout, act_order):
    from gptqmodel.nn_modules.qlinear import torch as layers
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(layer):
        inputs, outputs = layer.in_features, layer.out_features
        groups = torch.arange(inputs) // (inputs if group_size < 0 else group_size)
        groups = groups[torch.randperm(inputs)] if act_order else groups
        packed = layers.TorchLinear(
            bits, group_size, False, act_order, inputs, outputs, bias=False
        )  # fmt: skip
        packed.pack_original(layer, *on_grid(layer, bits, groups), groups.int())
        packed.post_init()
        with torch.compiler.set_stance("force_eager"):
            weight = packed.dequantize_weight().T
        if layout == "gptq":
            config = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
            convert_gptq_v2_to_v1_format_module(packed, config)
        return {n: getattr(packed, n) for n in ("qweight", "qzeros", "scales", "g_idx")}, weight

    settings = {"bits": bits, "group_size": group_size, "checkpoint_format": layout}
    write(tmp_path, model := llama(), pack, settings, "quantize_config.json")
    assert_loads_as(tmp_path, model)


SCHEMES = {
    "int8": {"num_bits": 8, "strategy": "channel"},
    "int8 per tensor": {"num_bits": 8, "strategy": "tensor"},
    "int4": {"num_bits": 4, "strategy": "group", "group_size": 128},
    "int4 with zeros": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
    "fp8": {"type": "float", "strategy": "channel"},
    "fp8 per tensor": {"type": "float", "strategy": "tensor"},
    "fp8 in blocks": {"type": "float", "strategy": "block", "block_structure": [128, 128]},
}


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(tmp_path, name):
    from compressed_tensors import quantization

    group = {"targets": ["Linear"], "weights": SCHEMES[name]}
    if name.startswith(("int8", "fp8")):
        kind = SCHEMES[name].get("type", "int")
        group["input_activations"] = {"type": kind, "strategy": "token", "dynamic": True}
    config = quantization.QuantizationConfig(config_groups={"0": group}, ignore=["re:.*head"])
    expected = copy.deepcopy(model := llama())
    quantization.apply_quantization_config(model, config)
    for path, layer in linears(model).items():
        scheme = layer.quantization_scheme.weights
        largest = 448 if scheme.type == "float" else 2 ** (scheme.num_bits - 1)
        layer.weight_scale.uniform_(0.06 / largest, 0.1 / largest)
        if not scheme.symmetric:
            layer.weight_zero_point.random_(-2, 3)
        zeros = getattr(layer, "weight_zero_point", None)
        rounded = quantization.fake_quantize(layer.weight, layer.weight_scale, zeros, scheme)
        expected.get_submodule(path).weight.copy_(rounded)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_loads_as(tmp_path, expected)


def test_block_fp8_with_partial_blocks(tmp_path):
    def pack(layer):
        outputs, inputs = layer.weight.shape
        scales = torch.rand(-(-outputs // 128), -(-inputs // 128)) * 1e-4 + 2e-4
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :inputs]
        codes = (layer.weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    model = tiny(transformers.LlamaForCausalLM, hidden_size=192, intermediate_size=320)
    write(tmp_path, model, pack, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_loads_as(tmp_path, model)


def mixtral():
    return tiny(transformers.MixtralForCausalLM, num_key_value_heads=2, num_local_experts=2)


def qwen_moe():
    """With a router that compiling quantizes, a shared expert, and experts one group wide."""
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64, "hidden_size": 128}
    experts = {"num_experts": 32, "num_experts_per_tok": 32, "num_key_value_heads": 2}
    return tiny(transformers.Qwen2MoeForCausalLM, num_hidden_layers=1, **sizes, **experts)


def falcon():
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_attention_heads": 4}
    config = transformers.FalconConfig(num_hidden_layers=1, **sizes)
    return transformers.FalconForCausalLM(config).eval()


def read_by_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model(IDS).logits


@pytest.mark.parametrize("make", [llama, mixtral, qwen_moe])
@pytest.mark.parametrize("weight_dtype", ["int8", "int4", "fp8"])
def test_transformers_reads_our_compressed_tensors(tmp_path, weight_dtype, make):
    model = make()
    expected = model(IDS).logits
    qcompile.compile(model, weight_dtype=weight_dtype, activation_scheme="none")
    qcompile.save(model, tmp_path, "compressed-tensors")
    theirs = read_by_transformers(tmp_path)
    ours = qcompile.uncompile(qcompile.load(tmp_path, activation_scheme="none"))
    assert error(ours(IDS).logits, theirs) < 0.005
    assert 0 < error(theirs, expected) < {"int8": 0.03, "int4": 0.3, "fp8": 0.1}[weight_dtype]
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights = [x for name, x in tensors.items() if ".experts." in name and "scale" not in name]
    assert all(x.dtype is not torch.float32 for x in weights)


@pytest.mark.parametrize("make", [llama, falcon, mixtral])
def test_int8_is_written_as_w8a8(tmp_path, make):
    from compressed_tensors import quantization

    qcompile.save(model := make(), tmp_path, "compressed-tensors")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    written = quantization.QuantizationConfig.model_validate(settings).config_groups["group_0"]
    preset = quantization.preset_name_to_scheme("W8A8", ["Linear"])
    assert written.format == "int-quantized"
    assert (written.weights, written.input_activations) == (
        preset.weights,
        preset.input_activations,
    )
    assert 0 < error(read_by_transformers(tmp_path), model(IDS).logits) < 0.03


@pytest.mark.parametrize("skip", ["*.experts", "*.0.mlp"])
def test_transformers_reads_experts_that_were_skipped(tmp_path, skip):
    expected = (model := mixtral())(IDS).logits
    qcompile.save(qcompile.compile(model, skip=[skip]), tmp_path, "compressed-tensors")
    assert error(read_by_transformers(tmp_path), expected) < 0.03
    assert error(qcompile.uncompile(qcompile.load(tmp_path))(IDS).logits, expected) < 0.03


def test_rotated_weights_are_not_written_for_other_engines(tmp_path):
    qcompile.save(llama(), tmp_path)
    with pytest.raises(ValueError, match="is rotated"):
        qcompile.save(qcompile.load(tmp_path), tmp_path / "other", "compressed-tensors")
