"""Writes checkpoints with another library's packer, and compares what qcompile reads."""

import json

import safetensors.torch
import torch
import transformers
from support import error, tiny
from torch import nn

import qcompile
from qcompile.weights.layers import QuantizedLinear

IDS = torch.arange(3, 27).view(2, 12)


def llama():
    return tiny(transformers.LlamaForCausalLM, hidden_size=256, intermediate_size=384)


def linears(model):
    return {n: m for n, m in model.model.named_modules(prefix="model") if isinstance(m, nn.Linear)}


def assert_loads_as(folder, expected, rtol=2**-10):
    """`expected` holds the library's own dequantized weights, which it may round to 16 bits."""
    loaded = qcompile.load(folder, dtype=torch.float32)
    for name, layer in linears(expected).items():
        found = loaded.get_submodule(name)
        assert isinstance(found, QuantizedLinear)
        torch.testing.assert_close(
            found.dequantize(), layer.weight.float(), rtol=rtol, atol=rtol / 1e4
        )
    assert error(loaded(IDS).logits, expected(IDS).logits) < 0.06
    assert loaded.lm_head.weight.is_floating_point()
    qcompile.save(loaded, folder / "own")
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(qcompile.load(folder / "own")(IDS).logits, loaded(IDS).logits)
        weight_only = qcompile.load(folder, dtype=torch.float32, activation_scheme="none")
        assert error(weight_only(IDS).logits, expected(IDS).logits) < 0.005


def write(folder, model, pack, settings, settings_file=None):
    """`pack` gives a layer's tensors and its dequantized weight, which the model then takes."""
    model.config.architectures = ["LlamaForCausalLM"]
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    for name, layer in linears(model).items():
        del tensors[f"{name}.weight"]
        parts, dequantized = pack(layer)
        tensors |= {f"{name}.{part}": x.contiguous() for part, x in parts.items()}
        layer.weight.copy_(dequantized)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    if settings_file is None:
        model.config.quantization_config = settings
    else:
        (folder / settings_file).write_text(
            json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n"
        )
    model.config.save_pretrained(folder)


def on_grid(layer, bits, groups, lowest_zero=0):
    """Moves a weight onto random codes. Returns the scales and zeros, as [outputs, groups]."""
    shape = layer.out_features, int(groups.max()) + 1
    scales = ((torch.rand(shape) + 0.5) * 0.05 / 2**bits).half()
    zeros = torch.randint(lowest_zero, 2**bits, shape)
    codes = torch.randint(2**bits, layer.weight.shape)
    layer.weight.copy_((codes - zeros[:, groups]) * scales[:, groups].float())
    return scales, zeros
