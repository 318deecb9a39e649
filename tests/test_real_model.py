"""A pretrained language model, which has the outliers that random weights lack."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import qcompile
from qcompile.cli import samples

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTINUATIONS = {
    "The capital of France is": "Paris",
    "Monday, Tuesday, Wednesday,": "Thursday",
    "One, two, three, four,": "five",
}


@pytest.fixture(scope="module")
def model():
    return samples.load_model(NAME)


@pytest.mark.parametrize("scheme", ["dynamic", "none"])
def test_it_continues_rightly_and_keeps_its_perplexity(model, scheme):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    ids = samples.sample_tokens(model, 2, 256)
    expected = float(qcompile.uncompile(model)(ids, labels=ids).loss.exp())
    qcompile.compile(model, activation_scheme=scheme)
    assert float(model(ids, labels=ids).loss.exp()) == pytest.approx(expected, rel=0.02)
    prompts = tokenizer(list(CONTINUATIONS), return_tensors="pt", padding=True)
    new = model.generate(**prompts, max_new_tokens=4, do_sample=False)[:, -4:]
    for text, word in zip(tokenizer.batch_decode(new), CONTINUATIONS.values(), strict=True):
        assert text.strip().startswith(word)
    assert qcompile.explain(model).coverage == 1


@pytest.mark.parametrize(
    ("kv_cache_dtype", "limit"), [("int8", 0.001), ("fp8_e4m3", 0.008), ("fp8_e5m2", 0.04)]
)
def test_an_8_bit_cache_of_400_tokens_stays_close_to_float(model, kv_cache_dtype, limit):
    ids = samples.sample_tokens(qcompile.uncompile(model), 1, 464)
    cache = qcompile.KVCache(model.config, kv_cache_dtype)
    model(ids[:, :400], cache=cache)
    result = model(ids[:, 400:], cache=cache).logits
    assert 0 < samples.error_of(model, result, model(ids).logits[:, 400:])[1] < limit


def test_keys_with_an_offset_and_a_dominant_direction_leave_pythia_close_to_float():
    model = samples.load_model("EleutherAI/pythia-70m")
    ids = samples.sample_tokens(model, 1, 160)
    expected = model(ids, use_cache=False).logits
    # Padding on the left makes a masked token the anchor.
    padded, mask = F.pad(ids, (5, 0)), (torch.arange(165) >= 5)[None]
    for kv_cache_dtype in ("int8", "fp8_e4m3", "fp8_e5m2"):
        cache = qcompile.KVCache(model.config, kv_cache_dtype)
        result = model(padded, attention_mask=mask, cache=cache).logits[:, 5:]
        assert samples.error_of(model, result, expected)[1] < 0.05
    result = qcompile.compile(model)(ids, use_cache=False).logits
    assert samples.error_of(model, result, expected)[1] < 0.02
    assert qcompile.explain(model).coverage == 1
