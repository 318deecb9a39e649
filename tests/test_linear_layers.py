"""Compiling, saving, loading and calibrating agree on which modules are linear layers."""

import json

import pytest
import safetensors
import torch
import torch.nn.functional as F
import transformers
from support import as_written, error, parameter, rewritten, tiny
from torch import nn
from torch.nn.utils import parametrizations, prune

import qcompile
from qcompile.weights.calibrated import Calibration
from qcompile.weights.layers import is_packed
from qcompile.weights.linear_layers import linear_layers

IDS = torch.arange(3, 15)[None]


def layer(forward, base=nn.Linear):
    module = type("Layer", (base,), {"forward": forward})(*[64, 64] * (base is nn.Linear))
    module.weight = parameter(64, 64)
    return module


def kinds():
    hooked = nn.Linear(64, 64)
    hooked.register_forward_hook(lambda module, args, y: 2 * y)
    return {
        "linear": nn.Linear(64, 64),
        "hooked": hooked,
        "conv1d": transformers.Conv1D(64, 64),
        "matmul": layer(lambda self, x: x @ self.weight.T + self.bias),
        "einsum": layer(lambda self, x: torch.einsum("...i,io->...o", x, self.weight), nn.Module),
        "scaled": layer(lambda self, x: 0.5 * F.linear(x, self.weight, self.bias)),
        "unbiased": layer(lambda self, x: F.linear(x.float(), self.weight.float())),
        "squashed": layer(lambda self, x: F.linear(x.tanh(), self.weight, self.bias)),
        "normalized": layer(lambda self, x: F.linear(x, F.normalize(self.weight))),
        "parametrized": parametrizations.weight_norm(nn.Linear(64, 64)),
        "offsets": layer(lambda self, x: x + self.weight[0], nn.Module),
    }


def chain():
    model = nn.Sequential()
    for name, module in kinds().items():
        model.add_module(name, module)
    return model.eval()


def test_the_rule_finds_the_layers_that_compiling_quantizes():
    model = qcompile.compile(chain())
    model(torch.randn(2, 3, 64))
    layers = linear_layers(model)
    assert list(layers) == [site.name for site in rewritten(model)] == list(kinds())[:8]
    assert [name for name in layers if layers[name].is_plain] == list(kinds())[:5]
    assert [name for name in layers if layers[name].is_transposed] == ["conv1d", "einsum"]


def test_the_rule_runs_no_hook_and_changes_no_module():
    def forward(self, x):
        self.seen.append(x)
        self.calls += 1
        return self.inner(x @ self.weight)

    module = layer(forward, nn.Module)
    module.seen, module.inner = [], nn.Tanh()
    module.register_buffer("calls", torch.zeros(()))
    module.inner.register_forward_pre_hook(lambda *_: module.seen.append("hook"))
    assert list(linear_layers(module)) == [""]
    assert (module.seen, int(module.calls)) == ([], 0)


def test_calibration_covers_each_layer_that_multiplies_its_own_input():
    model = qcompile.calibrate(chain(), [torch.randn(2, 128, 64)])
    found = [name for name, module in model.named_children() if Calibration.of(module)]
    assert found == list(kinds())[:7]


def causal(kind, **settings):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=256, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


MOE = {"num_key_value_heads": 2, "num_experts": 32, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "in_float"),
    [
        ("falcon", {}, []),
        ("bloom", {}, []),  # It reads its layers' weights, but only under a setting.
        ("mamba", {"time_step_rank": 32, "tie_word_embeddings": False}, ["lm_head"]),
        ("qwen3_moe", MOE, ["model.layers.0.mlp.gate"]),
    ],
)
def test_save_packs_what_explain_shows_and_load_gives_the_same_bits(
    tmp_path, kind, settings, in_float
):
    model = qcompile.compile(causal(kind, **settings))
    expected = model(IDS[:, :3], use_cache=False).logits
    qcompile.save(model, tmp_path)
    with safetensors.safe_open(tmp_path / "qcompile.safetensors", "pt") as file:
        saved = list(json.loads(file.metadata()["qcompile"])["layers"])
    modules = dict(model.named_modules())
    saved = ["lm_head" if isinstance(modules.get(path), nn.Embedding) else path for path in saved]
    assert set(saved) == {site.name for site in rewritten(model)}
    loaded = qcompile.load(tmp_path)
    assert [p for p in saved if not is_packed(loaded.get_submodule(p))] == in_float
    if in_float:
        assert torch.equal(loaded(IDS[:, :3], use_cache=False).logits, expected)


def test_a_model_that_writes_to_its_layers_weights_loads(tmp_path):
    model = causal("rwkv", num_hidden_layers=2, rescale_every=1)
    for weight in model.parameters():
        weight.add_(0.05 * torch.randn_like(weight))
    model.save_pretrained(tmp_path)
    assert 0 < error(as_written(qcompile.load(tmp_path), IDS).logits, model(IDS).logits) < 0.05


def replace_query(model):
    model.model.layers[0].self_attn.q_proj = kinds()["scaled"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: parametrizations.weight_norm(m.lm_head), "config has no lm_head.param"),
        (lambda m: prune.l1_unstructured(m.lm_head, "weight", 0.5), "config has no lm_head.w"),
        (lambda m: m.add_module("extra", nn.LayerNorm(4)), "config has no extra.weight"),
        (replace_query, "q_proj is a Layer, not a Linear"),
    ],
)
def test_a_model_that_would_load_as_another_is_not_saved(tmp_path, change, message):
    change(model := tiny(transformers.LlamaForCausalLM, attention_bias=True))
    with pytest.raises(ValueError, match=message):
        qcompile.save(model, tmp_path / "saved")
    assert not list(tmp_path.iterdir())
