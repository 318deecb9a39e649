"""Guessing ahead saves passes, and changes no token."""

import pytest
import torch
import transformers
from generation import SETTINGS, WIDE, generate, llama
from looping import REPEATING, assert_same, logged_passes, transformers_loop
from support import tiny

import qcompile
from qcompile.kernels.cpu import native

EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}


def longest_chain(log):
    return max(count for _, count, _ in log)


def copying(ids, scores):
    """Mostly repeats the text, so that long chains are tried, and some of them fail."""
    return scores if ids.shape[1] % 23 == 0 else scores.index_fill(1, ids[0, -8:-7], 1e3)


@pytest.mark.parametrize(
    ("kv_cache_dtype", "dtype"),
    [("auto", torch.bfloat16), ("int8", torch.float32), ("fp8", torch.float32)],
)
def test_a_chain_gives_the_same_bits_with_each_cache(kv_cache_dtype, dtype):
    """The text crosses pages, a window's end, and a chunk of the attention kernel's keys."""
    model = tiny(transformers.MistralForCausalLM, sliding_window=270, num_hidden_layers=1, **WIDE)
    qcompile.compile(model.to(dtype), kv_cache_dtype=kv_cache_dtype)
    ids = torch.cat([torch.zeros(1, 3, dtype=torch.long), REPEATING.repeat(1, 4)], 1)
    settings = {"max_new_tokens": 70, "logits_processor": [copying], **EVERYTHING}
    with logged_passes() as log:
        ours = generate(model, ids, **settings)
    assert longest_chain(log) > 8
    with transformers_loop():
        assert_same(ours, generate(model, ids, **settings))


def test_a_real_model_answers_alike_in_fewer_passes():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = qcompile.compile(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "Put this in the past tense: The ferry leaves the old harbour at nine and turns north."
    turn = [{"role": "user", "content": text}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    ways = (
        {},
        {"do_sample": True, "top_p": 0.9},
        {"stop_strings": "harbour", "tokenizer": tokenizer},
    )

    def answers():
        with logged_passes() as log:
            results = [generate(model, ids.input_ids, max_new_tokens=32, **way) for way in ways]
        return [result.tolist() for result in results], log

    guessed, log = answers()
    # Compiling again would trace and pack again.
    model.forward.config = model.forward.config.with_options(max_draft_tokens=0)
    plain, plain_log = answers()
    assert guessed == plain
    assert longest_chain(plain_log) == 1
    assert len(log) < len(plain_log)


def test_max_draft_tokens_caps_a_chain(monkeypatch):
    monkeypatch.setenv("QCOMPILE_MAX_DRAFT_TOKENS", "3")
    model = qcompile.compile(llama(num_hidden_layers=1))
    with logged_passes() as log:
        generate(model, REPEATING, max_new_tokens=30, logits_processor=[copying])
    assert longest_chain(log) == 4
    with pytest.raises(ValueError, match="max_draft_tokens=-1 is not supported; use 0 or"):
        qcompile.compile(model, max_draft_tokens=-1)


def test_no_guess_fails_at_a_limit_that_the_text_stays_within():
    sizes = {"n_positions": 66, "hidden_size": 128, "num_hidden_layers": 1}
    model = tiny(transformers.GPT2LMHeadModel, **sizes, **SETTINGS)
    settings = {"logits_processor": [copying], "stopping_criteria": [lambda x, _: x.shape[1] > 65]}
    for limit in (None, 65):
        qcompile.compile(model, max_model_len=limit)
        with logged_passes() as log:
            assert generate(model, REPEATING, max_new_tokens=99, **settings).shape[1] == 66
        assert longest_chain(log) > 1


def looking_ahead():
    model = llama(num_hidden_layers=1)
    model.config.is_causal = False
    return model, {}


REFUSED = {
    "a token has other logits in a chain than alone": looking_ahead,
    "linear runs as written": lambda: (llama(num_hidden_layers=1), {"skip": "lm_head"}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_whose_chains_may_differ_does_not_guess_and_the_report_says_why(reason):
    model, options = REFUSED[reason]()
    settings = {"max_new_tokens": 12, "logits_processor": [copying], **EVERYTHING}
    ours = generate(qcompile.compile(model, **options), REPEATING, **settings)
    assert f"did not guess ahead, because {reason}" in str(qcompile.explain(model))
    with transformers_loop():
        assert_same(ours, generate(model, REPEATING, **settings))


class Simulation:
    """Drafts for a model that knows its text, on a CPU where each guess costs `slope` of a pass."""

    def __init__(self, slope):
        self.sampling, self.slope = native.module().sampling, slope
        self.experience = self.sampling.FollowerTable(1024), self.sampling.PassCosts(15)

    def drafts(self, prompt):
        return self.sampling.Drafts(native.fastest().scans, *self.experience, prompt, [], 15)

    def speedup(self, prompt, text, slowness=lambda: 1):
        drafts, done, time = self.drafts(prompt), 0, 0
        while done < len(text):
            guesses, count = drafts.guess(len(text) - done - 1), 1
            while guesses[:count] == text[done : done + count]:
                count += 1
            logits = 9.0 * torch.nn.functional.one_hot(torch.tensor(text[done:][:count]), 200)
            logits = torch.cat([logits, torch.zeros(len(guesses) + 1 - count, 200)])
            seconds = 1 + self.slope * len(guesses)
            taken = text[done : done + count]
            drafts.learn(logits.data_ptr(), len(logits), 200, taken, seconds * slowness())
            done, time = done + count, time + seconds
        return len(text) / time


@pytest.mark.parametrize("slope", [0.03, 0.1, 0.4, 1.0])
def test_guesses_stop_where_they_do_not_pay(slope):
    simulation, cycle = Simulation(slope), [*range(20)] * 10
    assert simulation.speedup(cycle, cycle) > 0.8 * 16 / (1 + 15 * slope)
    for tokens in (2, 8, 200):
        assert simulation.speedup(cycle, torch.randint(tokens, (300,)).tolist()) > 0.97


def test_guessing_goes_on_through_noise_and_a_change_of_the_machines_speed():
    simulation, cycle = Simulation(0.05), [*range(20)] * 50
    for slowness in (1, 30, 1):
        noisy = lambda mean=slowness: mean * float(torch.randn(()).mul(0.2).exp())  # noqa: E731
        assert simulation.speedup(cycle[:100], cycle, noisy) > 0.75 * 16 / (1 + 15 * 0.05)


def test_a_later_call_learns_nothing_of_a_prompt_nor_of_more_than_one_token():
    def guesses_after(secret):
        simulation = Simulation(0.03)
        simulation.speedup([*range(100, 120), 0], secret * 3)
        return [simulation.drafts(prompt).guess(1) for prompt in ([100], [1, 2], [4, 2])]

    of_prompt, after_one, after_four = guesses_after([1, 2, 3, 4, 2, 5])
    assert of_prompt == []
    assert after_one == after_four != []
