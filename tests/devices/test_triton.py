from pathlib import Path

import pytest
import torch
from providers import KERNELS, device_for, multiply
from support import INT8_ERROR, error, mlp, rewritten, run_process, tiny
from transformers import LlamaForCausalLM

import qcompile
from qcompile.compiler import handing_over
from qcompile.formats import pages, rounding
from qcompile.formats.table import choose_format
from qcompile.kernels import registry
from qcompile.kernels.triton import TritonKernel
from qcompile.passes.graph import nodes
from qcompile.passes.graph.sites import Heads, Pages, Scores

DEVICE = device_for(KERNELS["triton_w8a8"])


@pytest.mark.parametrize("dtype", pages.DTYPES.values(), ids=str)
@pytest.mark.parametrize(("tokens", "size"), [(1, 64), (9, 24)])
@pytest.mark.parametrize("masking", ["causal", "keep", "bias and cap"])
def test_paged_attention_matches_float_attention_on_the_stored_values(dtype, tokens, size, masking):
    cache = torch.zeros(9, 2, 2, 2, 16, size, dtype=dtype), torch.zeros(9, 2, 2, 2, 16)
    cache += torch.randperm(8).view(2, 4).int(), torch.tensor([50, 50]).int(), 1
    # The second head's first token is an anchor.
    offsets = torch.randn(2, 1, size) * torch.tensor([0, 30])[:, None, None]
    pages.append(*cache, torch.randn(2, 2, 50, size) + offsets, torch.randn(2, 2, 50, size))
    query, scores = torch.randn(2, 6, tokens, size), Scores(size**-0.5)
    causal = torch.arange(50) <= torch.arange(50 - tokens, 50)[:, None]
    if masking == "bias and cap":
        scores = scores._replace(bias=torch.randn(6, tokens, 50), soft_cap=2.0)
    else:
        scores = scores._replace(
            keep=causal if masking == "causal" else torch.rand(2, 1, 1, 50) > 0.3
        )
    arguments = Heads(query), Pages(*cache, 50, torch.float32), scores, torch.float32
    expected = nodes.attention(*arguments)
    if masking == "causal":
        arguments = *arguments[:2], Scores(size**-0.5, causal=True, from_end=True), torch.float32
    kernel = KERNELS["triton_paged_attention"]
    kernel.load()
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), arguments)
    assert error(kernel.attend(*moved).cpu(), expected) < 2e-3


def test_torchs_int8_product_gives_the_same_bits_and_is_taken_if_faster(monkeypatch):
    from qcompile.kernels.triton import launching

    weight, results = (
        rounding.quantize(torch.randn(1064, 96) + 3, choose_format("int8", None, 96)),
        [],
    )
    x, bias = torch.randn(20, 96), torch.randn(1064)
    for way in (0, 1):
        monkeypatch.setattr(launching, "faster", lambda _, *ways, way=way: ways[way])
        results.append(multiply(KERNELS["triton_w8a8"], x, weight, bias))
    assert torch.equal(*results)

    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(launching.triton.testing, "do_bench", lambda way, **_: way())
    assert launching.faster("a size", lambda: 2.0, lambda: 1.0)() == 1.0


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Without one, the CPU takes the GPU's route: Triton's interpreter inside Inductor's code."""
    if DEVICE == "cpu":
        monkeypatch.setattr(TritonKernel, "device_type", "cpu")
        monkeypatch.setattr(TritonKernel, "is_supported", lambda self, device: None)
        monkeypatch.setitem(handing_over.COMPILERS, "cpu", "inductor")
        kernels = [k for k in registry.all_kernels() if isinstance(k, TritonKernel)]
        monkeypatch.setattr(registry, "_KERNELS", kernels)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_inductor_takes_the_rest_and_refolding_keeps_addresses():
    def addresses():
        watch = model[0].weight.untyped_storage().qcompile_watch
        return [x.data_ptr() for folded in watch.constants.values() for x in folded.constant[:2]]

    model, x, seen = mlp().to(DEVICE), torch.randn(5, 64, device=DEVICE), []
    fast = torch.compile(model, backend="qcompile")
    generated = torch._inductor.metrics.generated_kernel_count
    for _ in range(2):
        assert 0 < error(fast(x), model(x)) < INT8_ERROR
        seen.append(addresses())
        model[0].weight.data.neg_()
    assert seen[0] == seen[1]
    assert [site.kernel for site in rewritten(model)] == ["triton_w8a8"] * 2
    assert torch._inductor.metrics.generated_kernel_count > generated


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_language_model_generates_on_an_8_bit_cache(monkeypatch):
    # Inductor 2.8 writes C++ for transformers' mask that does not compile.
    monkeypatch.setitem(handing_over.COMPILERS, "cpu", "aot_eager")
    model = tiny(LlamaForCausalLM, num_hidden_layers=1).to(DEVICE)
    ids = torch.arange(3, 9, device=DEVICE)[None]
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings).logits
    qcompile.compile(model, kv_cache_dtype="int8", max_model_len=64)
    assert 0 < error(torch.cat(model.generate(ids, **settings).logits), torch.cat(expected)) < 0.04
    assert rewritten(model, "attention")[0].kernel == "triton_paged_attention"


@pytest.mark.parametrize("level", [70, 80, 89, 90])
def test_each_kernel_compiles_for_its_targets(level):
    script = Path(__file__).with_name("compile_triton.py")
    assert int(run_process(script, level, TRITON_INTERPRET="0")) >= 10
