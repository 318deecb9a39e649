"""What a TPU's Pallas kernels are given. They are traced and lowered for one, which needs none."""

import itertools

import jax
import pytest
import torch
import torch_xla
import transformers
from providers import KERNELS, multiply
from support import INT8_ERROR, as_written, compiled, error, rewritten, tiny
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.pallas_kernels import quantized_matmul_kernel as pallas_product
from torch_xla.experimental.pallas_kernels import ragged_paged_attention_v2 as pallas_attention

import qcompile
from qcompile.compiler import handing_over
from qcompile.formats import int8, pages, rounding
from qcompile.kernels import xla
from qcompile.passes.graph import nodes
from qcompile.passes.graph.sites import Heads, Pages, Scores

XLA = torch_xla.device()


@pytest.fixture(autouse=True)
def _on_a_v6e(monkeypatch):
    for module in (pallas_product, pallas_attention):
        monkeypatch.setattr(module, "get_tpu_version", lambda: 6)
    monkeypatch.setattr(xla, "_refuse", lambda *args, **kwargs: None)
    yield
    # jax would give another test these traces.
    jax.clear_caches()


def lower_for_a_tpu(kernel, operands, **settings):
    traced = kernel.trace(*map(custom_kernel.to_jax_shape_dtype_struct, operands), **settings)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.fixture
def attention_calls(monkeypatch):
    """No interpreter runs this kernel, so the results are those of torch_xla's reference."""
    calls = []

    def attend(*operands, use_kernel, **settings):
        lower_for_a_tpu(pallas_attention.ragged_paged_attention, operands, **settings)
        calls.append(operands)
        on_host = (x.cpu() for x in operands)
        y = custom_kernel.ragged_paged_attention(*on_host, use_kernel=False, **settings)
        return y.to(operands[0])

    monkeypatch.setattr(torch.ops.xla, "ragged_paged_attention", attend)
    return calls


def attention_operands(heads, key_heads, size, dtype, **scores):
    """Three new tokens of two sequences, the first of which starts with padding."""
    cache = torch.zeros(4, 1, 2, key_heads, 16, size, dtype=torch.int8)
    cache = cache, torch.zeros(cache.shape[:-1]), torch.randperm(4).view(2, 2).int()
    cache += torch.tensor([20, 20]).int(), 0
    pages.append(*cache, *torch.randn(2, 2, key_heads, 20, size))
    keep = (torch.arange(20) >= torch.tensor([[5], [0]]))[:, None, None]
    scores = Scores(size**-0.5, keep=keep, causal=True, from_end=True, **scores)
    return Heads(torch.randn(2, heads, 3, size).to(dtype)), Pages(*cache, 20, dtype), scores, dtype


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "dtype"),
    [
        (9, 3, 64, torch.float32),
        (9, 3, 64, torch.bfloat16),
        (9, 3, 64, torch.float16),
        (15, 5, 64, torch.bfloat16),
        (40, 10, 128, torch.float32),
        (12, 12, 64, torch.bfloat16),
        (14, 2, 64, torch.bfloat16),
        (4, 1, 256, torch.bfloat16),
    ],
    ids=str,
)
def test_attention_takes_real_models_heads(heads, key_heads, size, dtype, attention_calls):
    operands = attention_operands(heads, key_heads, size, dtype)
    result = nodes.attention_by(KERNELS["xla_paged_attention_tpu"].attend)(*operands)
    assert len(attention_calls) == 1
    assert result.dtype is dtype
    # The scores, the weights and the result are each rounded, on both sides.
    assert error(result.float(), nodes.attention(*operands).float()) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_key_heads_are_padded_to_the_next_count_that_the_kernel_takes(dtype):
    def is_taken(heads):
        dtypes = [custom_kernel.convert_torch_dtype_to_jax(dtype)] * 2
        try:
            return pallas_attention.get_min_heads_per_blk(heads, 2 * heads, *dtypes)
        except ValueError:
            return False

    for heads in range(1, 130):
        assert xla._tiled_heads(heads, dtype) == next(filter(is_taken, itertools.count(heads)))


def test_capped_scores_are_left_to_torch():
    operands = attention_operands(4, 2, 32, torch.float32, soft_cap=1.0)
    assert KERNELS["xla_paged_attention_tpu"].attend(*operands) is None


def test_generation_on_an_8_bit_cache_goes_through_the_kernel(attention_calls, monkeypatch):
    # The reference reads its lengths, and so cannot be compiled.
    monkeypatch.setattr(handing_over, "compile_nested", lambda function, *_: function)
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    model = tiny(transformers.LlamaForCausalLM, num_hidden_layers=1, **sizes)
    model.model.layers[0].self_attn.o_proj.weight.mul_(20)
    ids = torch.randint(3, 256, (2, 7))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(7) >= torch.tensor([[0], [3]])) * 1}
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.cat(model.generate(**inputs, **settings).logits)
    options = {"kv_cache_dtype": "int8", "max_model_len": 128, "disabled_kernels": "xla_w8a8_tpu"}
    qcompile.compile(model.to(XLA), **options)
    result = model.generate(**{k: x.to(XLA) for k, x in inputs.items()}, **settings).logits
    assert error(torch.cat(result).cpu(), expected) < INT8_ERROR
    assert len(attention_calls) == 2


@pytest.mark.parametrize(("kernel", "is_tuned"), [("xla_w8a8_tpu", True), ("xla_w8a16_tpu", False)])
def test_the_product_lowers_and_w8a8_finds_tuned_block_sizes(kernel, is_tuned, monkeypatch):
    blocks, look_up = [], pallas_product.get_tuned_block_sizes

    def note(*key):
        blocks.append(look_up(*key))
        return blocks[-1]

    def product(*operands, **settings):
        lower_for_a_tpu(pallas_product.quantized_matmul_int8, operands, **settings)
        return operands[0].new_zeros(len(operands[0]), len(operands[1]))

    monkeypatch.setattr(pallas_product, "get_tuned_block_sizes", note)
    monkeypatch.setattr(torch.ops.xla, "quantized_matmul_int8", product)
    weight = rounding.quantize(torch.zeros(8192, 1024), int8.INT8)
    multiply(KERNELS[kernel], torch.randn(16, 1024), weight, None)
    (found,) = blocks
    assert (found in pallas_product.TUNED_BLOCK_SIZES.values()) == is_tuned


@pytest.mark.usefixtures("interpreted_pallas")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_compiled_model_keeps_its_dtype(dtype):
    """torch_xla tells the compiler that the product gives float32, whatever it gives."""
    model = torch.nn.Linear(64, 64, bias=False).to(XLA, dtype)
    x = torch.randn(5, 64).to(XLA, dtype)
    result = compiled(model)(x).cpu()
    assert result.dtype is dtype
    assert error(result.float(), as_written(model, x).cpu().float()) < INT8_ERROR
    assert [site.kernel for site in rewritten(model)] == ["xla_w8a8_tpu"]
