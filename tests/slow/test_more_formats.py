"""4-bit floats, and integer formats with settings by layer, as their own libraries pack them."""

import copy

import compressed_tensors as ct
import pytest
import safetensors.torch
import torch
import transformers
from foreign import IDS, assert_loads_as, linears, llama, on_grid, write
from support import as_written, error, tiny
from torch import nn

import qcompile
from qcompile.weights.layers import QuantizedStack

pytestmark = pytest.mark.usefixtures("owners")


@pytest.mark.parametrize("preset", ["NVFP4A16", "NVFP4", "MXFP4A16"])
def test_compressed_tensors_fp4(tmp_path, preset):
    from compressed_tensors import quantization

    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    expected = copy.deepcopy(model := llama())
    quantization.apply_quantization_config(model, config)
    for path, layer in linears(model).items():
        factor = getattr(layer, "weight_global_scale", None)
        scales = 2.0 ** torch.randint(-8, -5, layer.weight_scale.shape)
        if factor is not None:
            scales = (scales * factor.uniform_(900, 1100)).to(torch.float8_e4m3fn).float()
        layer.weight_scale.data = scales
        scheme = layer.quantization_scheme.weights
        rounded = quantization.fake_quantize(
            layer.weight, scales, None, scheme, global_scale=factor
        )
        expected.get_submodule(path).weight.copy_(rounded)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_loads_as(tmp_path, expected, rtol=2**-22)


@pytest.mark.parametrize(("nested", "width"), [(False, 256), (True, 256), (True, 96)])
def test_bitsandbytes_nf4(tmp_path, nested, width):
    from bitsandbytes import functional

    def pack(layer):
        bits, state = functional.quantize_4bit(
            layer.weight, quant_type="nf4", compress_statistics=nested
        )
        parts = {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
        parts = {name: x.clone() for name, x in parts.items()}
        return {"weight": bits, **parts}, functional.dequantize_4bit(bits, state)

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = tiny(transformers.LlamaForCausalLM, hidden_size=width, intermediate_size=384)
    write(tmp_path, model, pack, settings.to_dict())
    assert_loads_as(tmp_path, model, rtol=0)


def test_gpt_oss_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts = {"num_local_experts": 3, "num_experts_per_tok": 3, "num_key_value_heads": 2}
    model = tiny(transformers.GptOssForCausalLM, intermediate_size=64, **experts)
    model.save_pretrained(tmp_path)
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    for name in [name for name, x in tensors.items() if x.dim() == 3]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    loaded = qcompile.load(tmp_path)
    assert sum(isinstance(module, QuantizedStack) for module in loaded.modules()) == 4
    assert error(loaded(IDS).logits, model(IDS).logits) < 0.02
    torch.testing.assert_close(loaded.dequantize().state_dict(), model.state_dict(), rtol=0, atol=0)


def pack_gptq(layer, bits, group_size, order=None):
    from gptqmodel.nn_modules.qlinear import torch as layers

    groups = (torch.arange(layer.in_features) if order is None else order) // group_size
    sizes = layer.in_features, layer.out_features
    packed = layers.TorchLinear(bits, group_size, False, order is not None, *sizes, bias=False)
    packed.pack_original(layer, *on_grid(layer, bits, groups), groups.int())
    parts = {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    return parts, layer.weight.clone()


def test_gptq_with_settings_by_layer(tmp_path):
    from gptqmodel.quantization.config import dynamic_get

    dynamic = {
        r"-:.*vision.*": {},
        r"+:.*\.0\..*down_proj": {"bits": 8, "group_size": 32},
        r".*mlp\..*": {"group_size": 64},
    }
    model = llama()
    paths = {layer: path for path, layer in linears(model).items()}

    def pack(layer):
        bits = dynamic_get(dynamic, paths[layer], "bits", 4)
        return pack_gptq(layer, bits, dynamic_get(dynamic, paths[layer], "group_size", 128))

    settings = {"quant_method": "gptq", "group_size": 128, "checkpoint_format": "gptq_v2"}
    write(tmp_path, model, pack, settings | {"dynamic": dynamic})
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("packing", ["auto_round", "auto_round:auto_gptq"])
def test_auto_round(tmp_path, packing):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    special = (model := llama()).model.layers[1].mlp.up_proj

    def pack(layer):
        bits, size = (8, 32) if layer is special else (4, 128)
        owner = qlinear_torch if packing == "auto_round" else qlinear_torch_zp
        packed = owner.QuantLinear(bits, size, layer.in_features, layer.out_features, False)
        scales, zeros = on_grid(layer, bits, torch.arange(layer.in_features) // size, lowest_zero=1)
        packed.device = "cpu"
        packed.pack(layer, scales, zeros, None, "cpu")
        return {
            n: getattr(packed, n) for n in ("qweight", "qzeros", "scales")
        }, layer.weight.clone()

    extra = {"model.layers.1.mlp.up_proj": {"bits": 8, "group_size": 32}, "lm_head": {"bits": 16}}
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}
    write(tmp_path, model, pack, settings | {"packing_format": packing, "extra_config": extra})
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("orders", ["none", "by expert"])
def test_a_gptq_moe_stays_packed_with_its_values(tmp_path, orders):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4, "num_key_value_heads": 2}
    tiny(transformers.MixtralForCausalLM, hidden_size=128, **experts).save_pretrained(tmp_path)
    floats = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    floats, packed = {name: x.clone() for name, x in floats.items()}, {}
    for name in [name for name in floats if ".experts." in name or "_proj" in name]:
        layer = nn.Linear(*floats[name].shape[::-1], bias=False)
        seed = len(packed) if orders == "by matrix" else sum(name.rsplit(".", 2)[0].encode())
        order = torch.randperm(128, generator=torch.Generator().manual_seed(seed))
        parts, floats[name] = pack_gptq(layer, 4, 32, None if orders == "none" else order)
        parts["bias"] = torch.zeros(layer.out_features)
        packed[name] = {name.replace("weight", part): x.contiguous() for part, x in parts.items()}
    safetensors.torch.save_file(floats, path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, disable_mmap=True)
    tensors = {k: x for name in floats for k, x in packed.get(name, {name: floats[name]}).items()}
    safetensors.torch.save_file(tensors, path)
    (tmp_path / "quantize_config.json").write_text('{"group_size": 32, "format": "gptq_v2"}')

    loaded = qcompile.load(tmp_path)
    assert sum(x.nbytes for x in loaded.parameters()) < 1.3 * path.stat().st_size
    assert error(loaded(IDS).logits, expected(IDS).logits) < 0.02
    assert qcompile.explain(loaded).coverage > 0.9
    qcompile.save(loaded, tmp_path / "own")
    assert torch.equal(
        as_written(qcompile.load(tmp_path / "own"), IDS)[0], as_written(loaded, IDS)[0]
    )
    torch.testing.assert_close(
        loaded.dequantize().state_dict(), expected.state_dict(), rtol=0, atol=0
    )
