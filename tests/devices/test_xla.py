"""On XLA's CPU device, which runs the same graphs as a TPU but for the Pallas kernels."""

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics
import transformers
from support import INT8_ERROR, as_written, compiled, error, mlp, rewritten, tiny

import qcompile
from qcompile.formats import pages

XLA = torch_xla.device()
CHANGES = [
    lambda weight: weight.neg_(),
    lambda weight: weight.data[3].fill_(1),
    lambda weight: weight.data.copy_(torch.randn(weight.shape)),
    lambda weight: weight.data.copy_(torch.randn(weight.shape)),
]


@pytest.mark.parametrize(("scheme", "kernel"), [("dynamic", "xla_w8a8"), ("none", "xla_w8a16")])
def test_two_instances_and_updated_weights_are_right(scheme, kernel):
    models, x = [mlp().to(XLA) for _ in range(2)], torch.randn(5, 64, device=XLA)
    for change in [lambda weight: None, *CHANGES]:
        for model in models:
            change(model[0].weight)
            result = compiled(model, activation_scheme=scheme)(x).cpu()
            assert 0 < error(result, as_written(model, x).cpu()) < INT8_ERROR
    assert [site.kernel for site in rewritten(model)] == [kernel] * 2
    assert qcompile.explain(model).graphs == 1
    assert torch_xla.debug.metrics.counter_value("DynamoExtractCompiledGraph")


@pytest.mark.parametrize("scheme", ["dynamic", "none"])
def test_a_small_language_model_generates_the_right_text(scheme):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(XLA)
    qcompile.compile(model, activation_scheme=scheme)
    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").to(XLA)
    new = model.generate(**prompt, max_new_tokens=3, do_sample=False)[0, -3:]
    assert tokenizer.decode(new.cpu()) == " Thursday, Friday"
    assert qcompile.explain(model).coverage == 1


def test_new_lengths_in_a_bucket_compile_nothing():
    eager = tiny(transformers.LlamaForCausalLM, num_hidden_layers=1)
    model = tiny(transformers.LlamaForCausalLM, num_hidden_layers=1)
    model.load_state_dict(eager.state_dict())
    qcompile.compile(model.to(XLA), kv_cache_dtype="int8")
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    counts = []
    for length in (5, 9, 12):
        ids = torch.arange(3, 3 + length)[None]
        result = torch.cat(model.generate(ids.to(XLA), max_length=None, **settings).logits).cpu()
        assert error(result[0], eager.generate(ids, **settings).logits[0][0]) < INT8_ERROR
        counts.append(torch_xla.debug.metrics.counter_value("DynamoExtractCompiledGraph"))
    assert counts[0] == counts[-1]


@pytest.mark.parametrize("dtype", pages.DTYPES.values(), ids=str)
def test_paged_attention_matches_the_cpus(dtype):
    cache = torch.zeros(9, 2, 2, 2, 16, 32, dtype=dtype), torch.zeros(9, 2, 2, 2, 16)
    cache += torch.randperm(8).view(2, 4).int(), torch.tensor([50, 33]).int()
    states = torch.randn(2, 2, 2, 33, 32)
    # The second sequence starts here, and its first head gets an anchor if XLA can read one.
    states[0, 1, 0] += 30 * torch.randn(32) * (dtype is torch.int8)
    torch.ops.qcompile.cache_append(*cache, 1, *states)
    query = torch.randn(2, 6, 3, 32)
    expected = torch.ops.qcompile.paged_attention(query, *cache, 1)
    result = torch.ops.qcompile.paged_attention(*(x.to(XLA) for x in (query, *cache)), 1)
    assert error(result.cpu(), expected) < 0.01
