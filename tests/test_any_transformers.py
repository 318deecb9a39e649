"""What must work on every supported release of transformers. CI also runs this on the oldest."""

import torch
import transformers
from generation import WIDE, assert_alike, assert_quantized, generate, llama, pair, untraced
from support import as_written, error, tiny

import qcompile
from qcompile.serving.transformers_internals import CACHE


def two_turns(model, **settings):
    first = generate(model, return_dict_in_generate=True, **settings)
    prompt = torch.cat([first.sequences, first.sequences[:, :3]], 1)
    return generate(model, prompt, return_dict_in_generate=True, **{CACHE: first[CACHE]} | settings)


def test_a_model_loads_quantized_and_saves(tmp_path):
    model = tiny(transformers.MixtralForCausalLM, num_key_value_heads=4, num_local_experts=2)
    model.save_pretrained(tmp_path / "float")
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(9)[None]
    loaded = load(tmp_path / "float", quantization_config=qcompile.QuantizationConfig())
    loaded.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    for again in (load(tmp_path / "saved"), qcompile.load(tmp_path / "saved")):
        assert 0 < error(as_written(again, ids).logits, model(ids).logits) < 0.03


def test_generate_runs_quantized_and_on_pages():
    fast, eager = pair(llama(num_hidden_layers=1), kv_cache_dtype="int8", max_num_batched_tokens=12)
    ours, _ = assert_alike(fast, eager, two_turns)
    assert ours[CACHE].pool.pages.dtype is torch.int8
    assert_quantized(fast)
    assert qcompile.explain(fast).graphs == 1
    assert "ran whole" not in str(qcompile.explain(fast))


@untraced
def test_windows_beams_and_guesses_are_exact():
    fast, eager = pair(tiny(transformers.MistralForCausalLM, sliding_window=8, **WIDE))
    for settings in ({"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"min_new_tokens": 2}):
        assert torch.equal(generate(fast, **settings), generate(eager, **settings))
    assert_alike(fast, eager, two_turns, 1e-4)
