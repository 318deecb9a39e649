"""Our own decoding loop gives what transformers' gives, and leaves to it what it does not know."""

import gc
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from generation import PROMPT, SETTINGS, generate, llama, untraced
from looping import REPEATING, Streamer, assert_same, logged_passes, transformers_loop
from support import tiny
from torch import nn

import qcompile
from qcompile.frontend import shortcuts
from qcompile.serving.decoding.passes import Passes

PADDED = torch.tensor([[0, 0, 0, 7, 8], [3, 4, 5, 6, 7], [0, 9, 8, 7, 6]])
BATCH = {"ids": PADDED, "attention_mask": (PADDED > 0).long(), "max_new_tokens": 20}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def assert_as_transformers(model, **settings):
    with logged_passes() as log:
        ours = generate(model, **settings)
    assert "own loop" not in str(qcompile.explain(model))
    with transformers_loop():
        assert_same(ours, generate(model, **settings))
    return log


def ending_apart(model):
    """End tokens with which the rows of the batch finish at different times."""
    tokens = generate(model, **BATCH)
    return [int(tokens[0, -17]), int(tokens[2, -12])]


def test_results_scores_and_caches_are_those_of_transformers_loop():
    model = qcompile.compile(llama(num_hidden_layers=1))
    ends = {"eos_token_id": ending_apart(model)}
    for settings in (
        {"ids": REPEATING, "max_new_tokens": 300},
        {"ids": REPEATING, "max_new_tokens": 20, **EVERYTHING},
        {"max_new_tokens": 1, **EVERYTHING},
        {"ids": None, "inputs_embeds": torch.randn(1, 5, 128), "repetition_penalty": 1.2},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2, **EVERYTHING},
        {**BATCH, **ends, **EVERYTHING},
        {
            **BATCH,
            **ends,
            "min_new_tokens": 6,
            "repetition_penalty": 1.5,
            "no_repeat_ngram_size": 2,
        },
        {**BATCH, "bad_words_ids": [[5, 6]], "forced_eos_token_id": 2, "suppress_tokens": [9]},
        {**BATCH, "stopping_criteria": [lambda ids, _: ids[:, -1] % 5 == 0]},
    ):
        log = assert_as_transformers(model, **settings)
        assert not log or log[-1][2], settings


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_finished_rows_leave_the_batch_unless_somebody_would_see_it(kind):
    sizes = {"d_kv": 16, "d_ff": 128, "num_hidden_layers": 1, "num_decoder_layers": 1}
    t5 = {"decoder_start_token_id": 1, "pad_token_id": 0, "initializer_factor": 4.0, **sizes}
    model = qcompile.compile(
        tiny(transformers.T5ForConditionalGeneration, **t5)
        if kind == "t5"
        else llama(num_hidden_layers=1)
    )
    settings = {**BATCH, "eos_token_id": ending_apart(model), "streamer": Streamer()}
    assert min(rows for rows, _, _ in assert_as_transformers(model, **settings)) < 3
    for seen in ({"return_dict_in_generate": True}, {"logits_processor": [lambda _, x: x]}):
        assert {rows for rows, _, _ in assert_as_transformers(model, **settings, **seen)} == {3}
    model.register_forward_hook(lambda *_: None)
    assert {rows for rows, _, _ in assert_as_transformers(model, **settings)} == {3}


@pytest.mark.parametrize("most", [0, None])
def test_a_token_takes_at_most_30_calls(most):
    # A graph depends on the keys of transformers' registry, of which each class has one.
    for number in range(100):
        tiny(type(f"Llama{number}", (transformers.LlamaModel,), {}), num_hidden_layers=0)
    model = qcompile.compile(llama(), max_draft_tokens=most)
    sampling = {"do_sample": True, "top_p": 0.9, "temperature": 3.0, "repetition_penalty": 1.1}

    def calls(count, **settings):
        events = []

        def note(frame, event, builtin):
            if event in ("call", "c_call"):
                events.append(frame.f_code.co_name if event == "call" else builtin.__name__)

        gc.collect()  # Or the finalizers of earlier tests' models would count.
        sys.setprofile(note)
        try:
            generate(model, **settings | {"max_new_tokens": count, "eos_token_id": 999})
        finally:
            sys.setprofile(None)
        return Counter(events)

    for settings in (sampling, BATCH):
        calls(110, **settings)
        longer, shorter = calls(110, **settings), calls(10, **settings)
        assert longer.total() - shorter.total() <= 30 * 100, str(longer - shorter)


def test_callbacks_see_each_token_once_and_never_a_guess():
    model = qcompile.compile(llama(num_hidden_layers=1))

    def run():
        cache, warper = qcompile.KVCache(model.config), transformers.TemperatureLogitsWarper(1.0)
        streamer = Streamer(lambda _: streamer.seen.append(cache.get_seq_length()))

        def process(ids, scores):
            streamer.seen.append((ids.tolist(), scores.tolist(), cache.get_seq_length()))
            warper.temperature *= 1.1
            return scores.index_add_(1, torch.tensor([ids.shape[1] % 3]), torch.full((1, 1), 99.0))

        def stop(ids, scores):
            streamer.seen.append((ids.tolist(), scores[-1].tolist()))
            return ids.shape[1] == 83

        callbacks = {"logits_processor": [process, warper], "stopping_criteria": [stop]}
        settings = {"cache": cache, "streamer": streamer, "max_new_tokens": 40, **EVERYTHING}
        return generate(model, torch.arange(3).repeat(19)[None], **callbacks, **settings), streamer

    with logged_passes() as log:
        ours, our_streamer = run()
    with transformers_loop():
        theirs, their_streamer = run()
    assert_same(ours, theirs)
    assert our_streamer.seen == their_streamer.seen
    assert sum(count for _, count, _ in log) > len(log) + 10


def flip(tensor):
    """Each change returns a function that undoes it."""
    tensor.data.neg_()
    return lambda: tensor.data.neg_()


def replace(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, before)


def changes(model):
    inner, layer, head = model.model, model.model.layers[0], model.lm_head
    other_mlp = type(layer.mlp)(model.config).eval()
    return {
        "packed weight": lambda: flip(layer.mlp.down_proj.weight),
        "norm": lambda: flip(layer.post_attention_layernorm.weight),
        "embedding": lambda: flip(inner.embed_tokens.weight),
        "buffer": lambda: flip(inner.rotary_emb.inv_freq),
        "data": lambda: replace(inner.norm.weight, "data", -inner.norm.weight),
        "parameter": lambda: replace(head, "weight", nn.Parameter(-head.weight)),
        "module": lambda: replace(layer, "mlp", other_mlp),
        "attribute": lambda: replace(layer.self_attn, "scaling", 3.0),
        "config": lambda: replace(model.config, "num_hidden_layers", 0),
        "outer hook": lambda: model.register_forward_hook(negate_logits).remove,
        "hook": lambda: inner.norm.register_forward_hook(lambda _, __, out: -out).remove,
    }


def negate_logits(module, args, output):
    output.logits.neg_()


def forced(ids, scores):
    """Makes every guess right, while the logits show what the model was."""
    return scores.index_fill(1, ids[0, -8:-7], 1e3)


def test_a_callbacks_change_to_the_model_counts_from_the_next_token(monkeypatch):
    """It comes in the middle of a chain. What fits no graph runs as written, to save the traces."""
    monkeypatch.setattr(shortcuts, "_CALLS_PER_SNAPSHOT", 1)
    model = qcompile.compile(llama(num_hidden_layers=1))

    def run(change):
        undo = []
        streamer = Streamer(lambda count: count == 6 and undo.append(change()))
        settings = {"logits_processor": [forced], "streamer": streamer, **EVERYTHING}
        result = generate(model, REPEATING, max_new_tokens=10, **settings)
        undo[0]()
        return result

    with logged_passes():
        generate(model, REPEATING)
    for name, change in changes(model).items():
        with torch.compiler.set_stance("eager_on_recompile"):
            with logged_passes() as log:
                ours = run(change)
            with transformers_loop():
                theirs = run(change)
        assert torch.equal(torch.cat(ours.logits), torch.cat(theirs.logits)), name
        assert sum(count for _, count, _ in log) > 9, name


def test_another_threads_update_counts_from_the_next_pass(monkeypatch):
    model, run = qcompile.compile(llama(num_hidden_layers=1), max_draft_tokens=0), Passes.run
    change = changes(model)["packed weight"]

    def paused(self, ids):
        logits = run(self, ids)
        if self.done == 5:
            assert self.was_replayed
            with ThreadPoolExecutor(1) as other:
                other.submit(change).result()
        return logits

    generate(model)
    with monkeypatch.context() as patch:
        patch.setattr(Passes, "run", paused)
        ours = generate(model, max_new_tokens=9, **EVERYTHING)
    change()
    streamer = Streamer(lambda count: count == 6 and change())
    with transformers_loop():
        assert_same(ours, generate(model, max_new_tokens=9, streamer=streamer, **EVERYTHING))


def test_another_threads_change_of_structure_ends_the_replay(monkeypatch):
    model, run = qcompile.compile(llama(num_hidden_layers=1), max_draft_tokens=0), Passes.run
    seen = []

    def paused(self, ids):
        if self.done == 5:
            with ThreadPoolExecutor(1) as other:
                other.submit(model.register_forward_hook, lambda *_: seen.append(self.done))
        return run(self, ids)

    monkeypatch.setattr(Passes, "run", paused)
    generate(model, max_new_tokens=50)
    assert seen[0] <= 5 + 32


def test_a_callback_may_switch_adapters_off():
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    model = qcompile.compile(peft.get_peft_model(llama(num_hidden_layers=1), settings).eval())

    def run():
        model.enable_adapter_layers()
        streamer = Streamer(lambda count: count == 6 and model.disable_adapter_layers())
        settings = {"logits_processor": [forced], "streamer": streamer, **EVERYTHING}
        return generate(model, REPEATING, max_new_tokens=10, **settings)

    with logged_passes() as log:
        ours = run()
    with transformers_loop():
        assert_same(ours, run())
    assert max(count for _, count, _ in log) > 5


def test_a_forward_with_side_effects_runs_for_each_token():
    class Counting(transformers.LlamaForCausalLM):
        def forward(self, input_ids, cache, **kwargs):
            self.last_ids = input_ids
            return super().forward(input_ids, cache=cache, **kwargs)

    model = qcompile.compile(tiny(Counting, num_hidden_layers=1, **SETTINGS))
    assert generate(model, REPEATING, max_new_tokens=9)[0, -2] == model.last_ids
    assert "for each token, because the model changes an object" in str(qcompile.explain(model))


def test_whisper_keeps_its_timestamp_rules():
    name, features = "openai/whisper-tiny", torch.randn(1, 80, 3000) / 4
    model = qcompile.compile(transformers.WhisperForConditionalGeneration.from_pretrained(name))
    settings = {"max_new_tokens": 12, "language": "en", "return_timestamps": True}
    settings |= {"force_unique_generate_call": True, "min_new_tokens": 12}
    with logged_passes() as log:
        ours = model.generate(features, **settings)
    assert "generate() last" not in (report := str(qcompile.explain(model))), report[-600:]
    assert log[-1][2]
    with transformers_loop():
        assert_same(ours, model.generate(features, **settings))


class OwnInputs(transformers.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        return super().prepare_inputs_for_generation(input_ids.roll(1), **kwargs)


UNKNOWN = {
    "the mode is beam_search": (transformers.LlamaForCausalLM, {"num_beams": 2}),
    "the call has no paged cache": (transformers.LlamaForCausalLM, {"use_cache": False}),
    "the call sets output_hidden_states": (
        transformers.LlamaForCausalLM, {"output_hidden_states": True}
    ),
    "token_type_ids grows": (transformers.GPT2LMHeadModel, {"token_type_ids": PROMPT % 2}),
    "OwnInputs has its own prepare_inputs_for_generation": (OwnInputs, {}),
}  # fmt: skip


@untraced
@pytest.mark.parametrize("reason", UNKNOWN)
def test_what_the_loop_does_not_know_takes_transformers_and_the_report_says_why(reason):
    kind, settings = UNKNOWN[reason]
    model = tiny(kind, **SETTINGS)
    expected = generate(model, **settings)
    assert torch.equal(generate(qcompile.compile(model), **settings), expected)
    assert f"transformers' own loop, because {reason}" in str(qcompile.explain(model))
