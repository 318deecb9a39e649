"""transformers' `generate()` and `generate_batch()` on a compiled model."""

import copy
import functools
import pickle

import peft
import pytest
import torch
import transformers
from generation import (
    LOGITS_ERROR,
    PROMPT,
    SETTINGS,
    WIDE,
    assert_alike,
    assert_quantized,
    generate,
    llama,
    pair,
    untraced,
)
from support import error, rewritten, tiny

import qcompile
from qcompile.torch_internals.dynamo import can_trace_less


def two_turns(model, **settings):
    first = generate(model, torch.arange(3, 60)[None], return_dict_in_generate=True, **settings)
    prompt = torch.cat([first.sequences, torch.arange(90, 95)[None]], 1)
    return generate(model, prompt, cache=first.cache, **settings)


def streamed(model, **settings):
    chunks = []
    streamer = type("Streamer", (), {"put": lambda _, x: chunks.append(x), "end": lambda _: None})
    generate(model, streamer=streamer(), **settings)
    return torch.cat([chunk.flatten() for chunk in chunks])


def after_an_edit(model, **settings):
    cache = generate(model, max_new_tokens=1, return_dict_in_generate=True).cache
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]
        layer.values[:, :, :5].neg_()
    return generate(model, PROMPT[:, :13], cache=cache, **settings)


def way(ids=PROMPT, **settings):
    return functools.partial(generate, ids=ids, **settings)


PADDED = torch.tensor([[0, 0, 0, 7, 8], [3, 4, 5, 6, 7], [0, 9, 8, 7, 6]])
WAYS = {
    "greedy": generate,
    # A seed gives other draws than in eager. test_sampling.py compares the distributions.
    "sampling": way(do_sample=True, top_k=1),
    "beams": way(torch.arange(3, 64)[None], num_beams=3),
    "padded": way(PADDED, attention_mask=(PADDED > 0).long()),
    "streaming": streamed,
    "two turns": two_turns,
    "an edited cache": after_an_edit,
    "one token": way(torch.tensor([[5]])),
    "in chunks": way(torch.arange(3, 250)[None]),
}


def test_every_way_of_generating_follows_eager_in_few_graphs():
    # With the usual weights, rounding alone puts one token in forty past the limit.
    fast, eager = pair(llama(initializer_range=0.07), max_num_batched_tokens=200)
    for name, each in WAYS.items():
        assert torch.equal(*assert_alike(fast, eager, each)), name
    assert_quantized(fast)
    report = qcompile.explain(fast)
    assert report.graphs <= (1 if can_trace_less() else 6)
    assert "ran whole" not in str(report)
    cache = generate(fast, PADDED, return_dict_in_generate=True).cache
    assert cache.pool is not None


@untraced
@pytest.mark.parametrize("name", WAYS)
def test_without_rounding_every_way_is_exact(name):
    assert_alike(*pair(llama(), max_num_batched_tokens=200), WAYS[name], limit=1e-4)


def test_after_two_calls_no_request_compiles():
    model = qcompile.compile(llama(num_hidden_layers=1))
    for ids in (PADDED[1:2], PADDED[:2]):
        generate(model, ids, attention_mask=(ids > 0).long(), max_new_tokens=3)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 3, 64, 65, 200):
            for batch in (1, 2, 5):
                ids = torch.randint(1, 256, (batch, length))
                assert generate(model, ids, attention_mask=torch.ones_like(ids)).shape[1] > length
    assert_quantized(model)


def assert_greedy(eager, prompt, tokens):
    """Each token is eager's choice, or one that rounding could put before it."""
    logits = eager(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    chosen = logits[range(len(tokens)), tokens]
    assert (logits.amax(1) - chosen).max() < 3 * LOGITS_ERROR * logits.std()


def test_prompt_lookup_may_guess_past_the_last_token():
    """The guesses also cross the end of the pages that `generate()` asked for."""
    fast, eager = pair(llama(num_hidden_layers=1))
    ids = torch.arange(3, 8).repeat(25)[None, :124]
    tokens = generate(fast, ids, prompt_lookup_num_tokens=10, max_new_tokens=3)[0].tolist()
    assert len(tokens) == 127
    assert_greedy(eager, tokens[:124], tokens[124:])
    assert_quantized(fast)


@untraced
@pytest.mark.parametrize("window", [None, 8])
def test_a_draft_model_changes_no_token(window):
    target, draft = (
        tiny(transformers.MistralForCausalLM, sliding_window=window, **WIDE) for _ in range(2)
    )
    expected = generate(target, max_new_tokens=12)
    settings = {"assistant_model": qcompile.compile(draft), "max_new_tokens": 12}
    assert torch.equal(generate(qcompile.compile(target), **settings), expected)


@untraced
def test_a_generous_max_new_tokens_reserves_no_more_than_is_there():
    fast, eager = pair(llama())
    assert_alike(fast, eager, way(max_new_tokens=10**12, eos_token_id=[*range(200)]), 1e-4)


@untraced
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_act_as_in_eager(method):
    model = peft.get_peft_model(llama(), method(task_type="CAUSAL_LM", num_virtual_tokens=150))
    fast, eager = pair(model.eval(), max_num_batched_tokens=8)
    assert_alike(fast, eager, way(attention_mask=torch.ones_like(PROMPT)), 1e-4)


def test_hooks_see_the_callers_tokens_and_cache_and_may_edit_it():
    def evict(module, args, kwargs, output):
        if output[0].shape[1] > 1:
            layer = kwargs["cache"].layers[module.layer_idx]
            layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]

    models, seen = pair(llama(num_hidden_layers=1), max_num_batched_tokens=8), []
    for model in models:
        model.model.layers[0].self_attn.register_forward_hook(evict, with_kwargs=True)
        model.model.embed_tokens.register_forward_hook(lambda _, ids, __: seen.append(ids[0]))
    ours, _ = assert_alike(*models, way(max_new_tokens=2, return_dict_in_generate=True))
    assert [ids.shape[1] for ids in seen] == [20, 1] * 2
    assert ours.cache.get_seq_length() == 11
    assert ours.cache.pool is not None


def test_layers_cut_to_different_lengths_still_run_quantized():
    fast, eager = pair(llama())
    results = []
    for model, cache in (
        (fast, qcompile.KVCache(fast.config)),
        (eager, transformers.DynamicCache()),
    ):
        eager(PROMPT, cache=cache)
        cache.layers[1].crop(-9)
        results.append(model(PROMPT[:, :1], cache=cache).logits)
    assert error(*results) < LOGITS_ERROR
    assert_quantized(fast)
    assert "left its pages" in str(qcompile.explain(fast))


SEQ2SEQ = {"decoder_start_token_id": 1, "pad_token_id": 0, "eos_token_id": 2}
MODELS = {
    "gpt2": lambda: tiny(transformers.GPT2LMHeadModel, hidden_size=128, **SETTINGS),
    "window": lambda: tiny(transformers.MistralForCausalLM, sliding_window=4, **WIDE),
    "t5": lambda: tiny(
        transformers.T5ForConditionalGeneration, d_kv=16, d_ff=128, num_decoder_layers=2, **SEQ2SEQ
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_architectures_follow_eager(name):
    fast, eager = pair(MODELS[name]())
    beams = way(
        PADDED, attention_mask=(PADDED > 0).long(), num_beams=2, return_dict_in_generate=True
    )
    ours, _ = assert_alike(fast, eager, beams)
    assert getattr(ours.cache, "self_attention_cache", ours.cache).pool is not None
    assert all(site.kernel for site in qcompile.explain(fast).sites)
    assert qcompile.explain(fast).programs == 1


def test_keys_of_a_shape_that_the_config_does_not_state_are_paged_too():
    model = tiny(transformers.FalconForCausalLM, num_hidden_layers=1, hidden_size=128, **SETTINGS)
    fast, eager = pair(model, kv_cache_dtype="int8")
    ours, _ = assert_alike(fast, eager, way(return_dict_in_generate=True))
    assert ours.cache.pool.pages.shape[3] == 1
    assert rewritten(fast, "attention")


@untraced
def test_latent_attention_generates_but_refuses_an_8_bit_cache():
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
    model = tiny(transformers.DeepseekV3ForCausalLM, num_key_value_heads=4, **sizes, **SETTINGS)
    assert_alike(*pair(model), limit=1e-4)
    with pytest.raises(ValueError, match="needs keys and values of one shape"):
        generate(qcompile.compile(model, kv_cache_dtype="int8"))


@untraced
def test_a_window_that_no_mask_applies_holds_as_in_eager():
    fast, eager = pair(llama(sliding_window=4))
    assert_alike(fast, eager, limit=1e-4)
    assert "leaves its sliding window to the cache" in str(qcompile.explain(fast))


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
    eager = llama(num_hidden_layers=1)
    fast = copy.deepcopy(eager)
    fast.compile(backend="qcompile", fullgraph=True)
    choice = {"cache_implementation": cache}
    if cache == "paged":
        choice = {"cache": qcompile.KVCache(fast.config)}
    assert_alike(fast, eager, lambda m, **kw: generate(m, **kw | (choice if m is fast else {})))
    assert_quantized(fast)
    assert qcompile.explain(fast).graphs <= 4


@untraced
def test_max_model_len_is_a_clear_limit():
    fast = qcompile.compile(llama(), max_model_len=4)
    with pytest.raises(ValueError, match="6 tokens are over the cache's max_model_len of 4"):
        generate(fast, torch.arange(3, 9)[None])


@untraced
def test_a_pickled_model_still_generates_on_pages():
    fast = pickle.loads(pickle.dumps(qcompile.compile(llama(), kv_cache_dtype="fp8")))
    cache = generate(fast, torch.arange(3, 9)[None], return_dict_in_generate=True).cache
    assert cache.pool.pages.dtype is torch.float8_e4m3fn
    assert "_prepare_cache_for_generation" not in vars(qcompile.uncompile(fast))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_continuous_batching_follows_eager(kv_cache_dtype):
    fast, eager = pair(llama(), kv_cache_dtype=kv_cache_dtype, max_num_batched_tokens=48)
    prompts = [list(range(3, 3 + length)) for length in (5, 70, 5, 90, 17)]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    results = fast.generate_batch(prompts, settings)
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert len(result.generated_tokens) == 6
        assert_greedy(eager, prompt, result.generated_tokens)
    assert_quantized(fast)
    report = qcompile.explain(fast)
    assert report.graphs <= 4
    assert "own cache" not in str(report)


def test_a_server_takes_the_token_budget_and_warns_of_its_memory():
    fast = qcompile.compile(llama(max_position_embeddings=1000))
    with pytest.warns(UserWarning, match=r"limit of 1000 tokens, which takes 1\.0 MB"):
        manager = fast.init_continuous_batching()
    assert manager.continuous_batching_config.max_batch_tokens == qcompile.token_budget("cpu")


def test_a_callback_that_changes_the_model_is_followed():
    def halfway(model, logits_processor):
        def change(ids, scores):
            if ids.shape[1] == 24:
                model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
            return scores

        return generate(model, max_new_tokens=7, logits_processor=[*logits_processor, change])

    assert_alike(*pair(llama(num_hidden_layers=1)), halfway)


def test_a_forward_that_changes_its_model_is_followed():
    models = pair(llama(num_hidden_layers=1))
    for model in models:
        model.steps = 0

        def count(module, args, output, model=model):
            model.steps += 1
            return output * (-1 if model.steps > 4 else 1)

        model.model.norm.register_forward_hook(count)
    assert_alike(*models)


@untraced
@pytest.mark.parametrize("minimum", [{"min_new_tokens": 5}, {"min_length": 23}])
def test_minimum_lengths_hold_as_in_eager(minimum):
    settings = {"eos_token_id": [*range(200), 999], **minimum}
    assert torch.equal(*(generate(model, **settings) for model in pair(llama())))
