import pytest
import torch
from providers import KERNELS, skip_unless_this_cpu_runs
from support import FLOAT, compiled, error, mlp, rewritten, tiny
from transformers import LlamaForCausalLM

import qcompile
from qcompile.kernels import libraries
from qcompile.passes.graph import nodes
from qcompile.passes.graph.sites import Heads, Pages, Scores


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"kernels": "ipex", "weight_dtype": "int4"}, "ipex_w4a16"),
        ({"kernels": "ipex"}, "ipex_w8a16"),
        ({"kernels": "onednn"}, "onednn_w8a8"),
    ],
)
def test_a_named_provider_agrees_with_our_kernels_and_follows_updates(options, kernel):
    skip_unless_this_cpu_runs(KERNELS[kernel])
    model, x = mlp(), torch.randn(3, 5, 64)
    for _ in range(2):
        expected = compiled(model, **options | {"kernels": "cpu"})(x)
        assert error(compiled(model, **options)(x), expected) < 0.02
        model[0].weight.neg_()
    assert [site.kernel for site in rewritten(model)] == [kernel] * 2


@pytest.mark.parametrize(
    ("padding", "size", "in_ipex"), [(0, 1.0, True), (4, 1.0, False), (0, 1e-6, False)]
)
def test_e5m2_attention_runs_in_ipex_unless_it_needs_a_mask_or_scales(padding, size, in_ipex):
    model = tiny(LlamaForCausalLM, num_key_value_heads=2, head_dim=32, initializer_range=0.1)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.mul_(size)
        layer.self_attn.o_proj.weight.div_(size)
    ids, mask = torch.randint(256, (2, 70)), (torch.arange(70) >= torch.tensor([[0], [padding]]))

    def logits(**options):
        cache = qcompile.KVCache(model.config, "fp8_e5m2")
        qcompile.compile(model, **options)
        parts = slice(60), slice(60, 69), slice(69, 70)
        steps = [model(ids[:, x], attention_mask=mask[:, : x.stop], cache=cache) for x in parts]
        return torch.cat([step.logits for step in steps], 1)[mask]

    expected = model(ids, attention_mask=mask).logits[mask]
    own = error(logits(**FLOAT), expected)
    with torch.profiler.profile() as profile:
        result = logits(**FLOAT, kernels="ipex, aten")
    assert error(result, expected) < 1.5 * own
    assert any("flash_attn_varlen" in event.name for event in profile.events()) == in_ipex
    assert [site.kernel for site in rewritten(model, "attention")] == ["ipex_paged_attention"] * 2


def test_e5m2_attention_is_exact_on_the_stored_values():
    kernel = KERNELS["ipex_paged_attention"]
    kernel.load()
    cache = torch.full((9, 2, 2, 2, 16, 32), torch.nan).to(torch.float8_e5m2)
    cache = cache, torch.zeros(cache.shape[:-1]), torch.randperm(8).view(2, 4).int()
    kernel.append(*cache, torch.tensor([50, 50]).int(), 1, *torch.randn(2, 2, 2, 50, 32))
    keys = Pages(*cache, torch.tensor([50, 33]).int(), 1, 50, torch.float32)
    for tokens in (1, 7):
        scores = Scores(0.2, causal=True, from_end=True)
        arguments = Heads(torch.randn(2, 6, tokens, 32)), keys, scores, torch.float32
        assert 0 < error(kernel.attend(*arguments), nodes.attention(*arguments)) < 2**-7


def test_naming_ipex_leaves_other_attention_as_written():
    model, ids = tiny(LlamaForCausalLM), torch.arange(9)[None]
    assert error(compiled(model, kernels="ipex")(ids).logits, model(ids).logits) < 0.02
    assert not rewritten(model, "attention")


def test_a_library_without_the_operator_says_what_to_install():
    with pytest.raises(ImportError, match=r"no operator torch_ipex\.absent; install intel"):
        libraries.load_operator("intel_extension_for_pytorch", "torch_ipex.absent")
