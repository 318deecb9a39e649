"""transformers' `generate()` and `generate_batch()` on a compiled model."""

import copy
import pickle

import pytest
import torch
import transformers
from support import FLOAT, error, rewritten, tiny

import qcompile
from qcompile.frontend.generating import GeneratingForward
from qcompile.serving.chunking import chunk_size, multimodal_items

SETTINGS = {"initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None}


def llama(**settings):
    return tiny(transformers.LlamaForCausalLM, num_key_value_heads=2, **SETTINGS | settings)


def pair(model, **options):
    """A compiled model and its eager twin."""
    return qcompile.compile(copy.deepcopy(model), **options), model


def generate(model, ids, **settings):
    torch.manual_seed(1)
    return model.generate(ids, **{"max_new_tokens": 12} | settings)


def two_turns(model):
    first = generate(model, torch.arange(3, 60)[None], return_dict_in_generate=True)
    prompt = torch.cat([first.sequences, torch.arange(90, 95)[None]], 1)
    return generate(model, prompt, cache=first.cache)


def streamed(model):
    chunks = []
    streamer = type("Streamer", (), {"put": lambda _, x: chunks.append(x), "end": lambda _: None})
    generate(model, torch.arange(3, 9)[None], streamer=streamer())
    return torch.cat([chunk.flatten() for chunk in chunks])


PADDED = torch.tensor([[0, 0, 0, 7, 8], [3, 4, 5, 6, 7], [0, 9, 8, 7, 6]])
WAYS = {
    "greedy": lambda m: generate(m, torch.arange(3, 9)[None]),
    "sampling": lambda m: generate(m, torch.arange(3, 19)[None], do_sample=True, top_k=5),
    "beams": lambda m: generate(m, torch.arange(3, 61)[None], num_beams=3),
    "padded": lambda m: generate(m, PADDED, attention_mask=(PADDED > 0).long()),
    "streaming": streamed,
    "two turns": two_turns,
    "one token": lambda m: generate(m, torch.tensor([[5]])),
}


def test_every_way_of_generating_matches_eager_in_six_graphs():
    fast, eager = pair(llama(), **FLOAT)
    for name, way in WAYS.items():
        assert torch.equal(way(fast), way(eager)), name
    assert qcompile.explain(fast).graphs <= 6
    assert len(rewritten(fast, "attention")) == 2
    output = generate(fast, PADDED, return_dict_in_generate=True)
    assert isinstance(output.cache, qcompile.KVCache)


def test_after_the_readmes_warm_up_no_request_compiles():
    model = qcompile.compile(llama())
    for ids in (PADDED[1:2], PADDED[:2]):
        generate(model, ids, attention_mask=(ids > 0).long(), max_new_tokens=3)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 3, 64, 65, 200):
            for batch in (1, 2, 5):
                ids = torch.randint(1, 256, (batch, length))
                assert generate(model, ids, attention_mask=torch.ones_like(ids)).shape[1] > length


def test_prompt_lookup_crops_the_cache():
    ids = torch.arange(3, 8).repeat(13)[None, :62]
    results = [generate(model, ids, prompt_lookup_num_tokens=4) for model in pair(llama(), **FLOAT)]
    assert torch.equal(*results)


SEQ2SEQ = {"decoder_start_token_id": 1, "pad_token_id": 0, "eos_token_id": 2}
MODELS = {
    "gpt2": lambda: tiny(transformers.GPT2LMHeadModel, **SETTINGS),
    "window": lambda: tiny(
        transformers.MistralForCausalLM, num_key_value_heads=2, sliding_window=4, **SETTINGS
    ),
    "t5": lambda: tiny(
        transformers.T5ForConditionalGeneration, d_kv=16, d_ff=128, num_decoder_layers=2, **SEQ2SEQ
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_architectures_match_eager(name):
    fast, eager = pair(MODELS[name](), **FLOAT)
    settings = {"attention_mask": (PADDED > 0).long(), "num_beams": 2, "output_logits": True}
    ours, theirs = (
        generate(m, PADDED, return_dict_in_generate=True, **settings) for m in (fast, eager)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert error(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-4
    assert isinstance(getattr(ours.cache, "self_attention_cache", ours.cache), qcompile.KVCache)
    assert all(site.kernel for site in qcompile.explain(fast).sites)


def test_whisper_transcribes_as_in_float_with_its_encoder_quantized():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    settings = {"max_new_tokens": 3, "language": "en", "return_dict_in_generate": True}
    features, settings["output_logits"] = torch.randn(1, 80, 3000) / 4, True
    expected = model.generate(features, **settings)
    result = qcompile.compile(model).generate(features, **settings)
    assert error(result.logits[0], expected.logits[0]) < 0.05
    assert qcompile.explain(model).coverage > 0.95


@pytest.mark.parametrize("cache", ["dynamic", "static", "paged"])
def test_the_named_backend_works_with_each_cache(cache):
    eager, ids = llama(), torch.arange(3, 9)[None]
    fast = copy.deepcopy(eager)
    fast.compile(backend="qcompile", options=FLOAT, fullgraph=True)
    choice = {"cache_implementation": cache}
    if cache == "paged":
        choice = {"cache": qcompile.KVCache(fast.config)}
    assert torch.equal(generate(fast, ids, **choice), generate(eager, ids))
    assert len(rewritten(fast, "attention")) == 2
    assert qcompile.explain(fast).graphs <= 4


def test_a_long_prompt_runs_in_chunks(monkeypatch):
    steps, run = [], GeneratingForward._run_step
    monkeypatch.setattr(
        GeneratingForward, "_run_step", lambda *args: steps.append(args[1].new) or run(*args)
    )
    fast, eager = pair(llama(), max_num_batched_tokens=24, **FLOAT)
    assert torch.equal(two_turns(fast), two_turns(eager))
    assert steps[:4] == [24, 24, 9, 1]


def test_no_chunk_splits_a_multimodal_item():
    ids = torch.tensor([[1] * 6 + [9] * 5 + [1] * 20])
    items = multimodal_items(ids, transformers.PreTrainedConfig(image_token_id=9))
    assert items == [range(6, 11)]
    assert [chunk_size(budget, items) for budget in (2, 8, 12)] == [6, 6, 12]


def test_max_model_len_is_a_clear_limit():
    fast = qcompile.compile(llama(), max_model_len=4)
    with pytest.raises(ValueError, match="6 tokens are over the cache's max_model_len of 4"):
        generate(fast, torch.arange(3, 9)[None])


def test_a_pickled_model_still_generates_on_pages():
    fast = pickle.loads(pickle.dumps(qcompile.compile(llama(), kv_cache_dtype="fp8")))
    cache = generate(fast, torch.arange(3, 9)[None], return_dict_in_generate=True).cache
    assert cache.pool.pages.dtype is torch.float8_e4m3fn
    assert "_prefill" not in vars(qcompile.uncompile(fast))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_continuous_batching_matches_generate(kv_cache_dtype):
    options = FLOAT | {"kv_cache_dtype": kv_cache_dtype, "max_num_batched_tokens": 48}
    fast, eager = pair(llama(), **options)
    if kv_cache_dtype == "int8":
        eager = copy.deepcopy(fast)
    prompts = [list(range(3, 3 + length)) for length in (5, 70, 5, 90, 17)]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    results = fast.generate_batch(prompts, settings)
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = generate(eager, torch.tensor([prompt]), max_new_tokens=6)
        assert result.generated_tokens == expected[0, len(prompt) :].tolist()
    assert len(rewritten(fast, "attention")) == 2
    assert qcompile.explain(fast).graphs <= 4


def test_a_server_takes_the_token_budget_and_warns_of_its_memory():
    fast = qcompile.compile(llama(max_position_embeddings=1000))
    with pytest.warns(UserWarning, match=r"limit of 1000 tokens, which takes 512\.0 kB"):
        manager = fast.init_continuous_batching()
    assert manager.continuous_batching_config.max_batch_tokens == qcompile.token_budget("cpu")


def test_a_callback_that_changes_the_model_is_followed():
    ids, results = torch.arange(3, 9)[None], []
    for model in pair(llama(), **FLOAT):

        def change(ids, scores, model=model):
            if ids.shape[1] == 13:
                model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
            return scores

        plain = generate(model, ids)
        results.append((plain, generate(model, ids, logits_processor=[change])))
    torch.testing.assert_close(*results)
    assert not torch.equal(*results[0])


def test_a_forward_that_changes_its_model_is_followed():
    results = []
    for model in pair(llama(), **FLOAT):
        model.steps = 0

        def count(module, args, output, model=model):
            model.steps += 1
            return output * (-1 if model.steps > 6 else 1)

        model.model.norm.register_forward_hook(count)
        model(torch.arange(3, 9)[None], cache=qcompile.KVCache(model.config))
        model.steps = 0
        results.append(generate(model, torch.arange(3, 9)[None], max_new_tokens=9))
    assert torch.equal(*results)


@pytest.mark.parametrize("minimum", [{"min_new_tokens": 5}, {"min_length": 9}])
def test_minimum_lengths_hold_as_in_eager(minimum):
    fast, eager = pair(llama(), **FLOAT)
    ids, settings = torch.arange(3, 9)[None], {"eos_token_id": [*range(200), 999], **minimum}
    assert torch.equal(generate(fast, ids, **settings), generate(eager, ids, **settings))
