"""Continuous batching: one program for a step, and answers that do not depend on the batch."""

import contextlib
import copy
import math
import time

import pytest
import torch
import transformers
from generation import llama, untraced
from support import tiny
from traces import needs_thrift, no_trace
from transformers import ContinuousBatchingConfig, GenerationConfig

import qcompile
from qcompile.frontend.replay import Replay
from qcompile.serving.batching import scheduler_internals
from qcompile.serving.batching.packing import Packer
from qcompile.serving.batching.sampling import drawn


def prompt(length, seed=0):
    generator = torch.Generator().manual_seed(1000 * seed + length)
    return torch.randint(3, 256, (length,), generator=generator).tolist()


def answers(model, prompts, new=4, sampling=None, **batching):
    """The tokens and their log-probabilities, which show a change in any bit of the logits."""
    settings = GenerationConfig(max_new_tokens=new, eos_token_id=-1, **sampling or {})
    config = ContinuousBatchingConfig(return_logprobs=True, **batching)
    results = model.generate_batch(prompts, settings, config).values()
    assert all(result.error is None for result in results)
    return [(result.generated_tokens, result.logprobs) for result in results]


def with_large_keys(model):
    """So that an 8-bit cache stores keys relative to each sequence's first."""
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight *= 8
    return model


@pytest.fixture(scope="module")
def model():
    return qcompile.compile(llama(num_hidden_layers=1))


@pytest.fixture
def calls(monkeypatch):
    """The rows of each call of the model. A replayed call's are a tuple."""
    seen, call, call_on = [], Packer._call, Packer._call_on

    def called(self, rows, *rest):
        seen.append(tuple(rows))
        return call(self, rows, *rest)

    def not_replayed(*arguments):
        seen[-1] = list(seen[-1])
        return call_on(*arguments)

    monkeypatch.setattr(Packer, "_call", called)
    monkeypatch.setattr(Packer, "_call_on", not_replayed)
    return seen


@pytest.fixture
def long_runs(monkeypatch):
    """No clock ends a run of steps without the scheduler."""
    monkeypatch.setattr(scheduler_internals, "_LONGEST_RUN", math.inf)


@contextlib.contextmanager
def started(model):
    """Gives a manager, and a function from a request to all of its outputs."""

    def ask(tokens, new, **settings):
        manager.add_request(tokens, max_new_tokens=new, **settings)
        outputs = [manager.get_result(timeout=60)]
        while not outputs[-1].is_finished():
            outputs.append(manager.get_result(timeout=60))
        return outputs

    settings = GenerationConfig(eos_token_id=-1)
    config = ContinuousBatchingConfig(return_logprobs=True, num_blocks=8, page_size=64)
    with model.continuous_batching_context_manager(
        settings, continuous_batching_config=config
    ) as manager:
        yield manager, ask


def tokens_in(calls):
    return sum(len(row.tokens) for rows in calls for row in rows)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_an_answer_has_the_same_bits_in_any_batch(kv_cache_dtype):
    fast = qcompile.compile(with_large_keys(llama()), kv_cache_dtype=kv_cache_dtype)
    prompts = [prompt(length) for length in (1, 5, 40, 60, 61, 62, 63, 64, 65, 300, 600)]
    prompts.append([*prompts[-2][:200], 7])
    threads = torch.get_num_threads()
    alone = [answers(fast, [each])[0] for each in prompts]
    torch.set_num_threads(2)
    try:
        assert answers(fast, prompts) == alone
    finally:
        torch.set_num_threads(threads)
    assert answers(fast, prompts, max_batch_tokens=37) == alone
    assert "own cache" not in str(qcompile.explain(fast))


def test_requests_that_lose_their_blocks_give_the_same_answers(model, calls):
    prompts = [prompt(60, seed) for seed in range(4)]
    expected, needed = answers(model, prompts, 10), tokens_in(calls)
    assert answers(model, prompts, 10, num_blocks=5, page_size=64) == expected
    assert tokens_in(calls) > 2 * needed


@untraced
def test_prompts_and_decoding_requests_share_one_call(model, calls):
    answers(model, [prompt(length) for length in (3, 9, 20, 31)], max_batch_tokens=24)
    assert max(map(len, calls)) == 24
    assert len(calls) <= 7
    assert tokens_in(calls) == 3 + 9 + 20 + 31 + 4 * 3


@untraced
def test_a_lone_prompt_is_one_row(model, calls):
    answers(model, [prompt(9)], 1)
    assert [[len(row.tokens) for row in rows] for rows in calls] == [[9]]


@pytest.mark.parametrize("new", [1, 3])
@untraced
def test_a_shared_prefix_is_computed_once(model, calls, new):
    answers(model, [prompt(128) + prompt(5, seed) for seed in range(6)], new)
    assert tokens_in(calls) == 128 + 6 * (5 + new - 1)


def test_replays_and_runs_without_the_scheduler_change_no_bit(model, calls, long_runs, monkeypatch):
    job = model, [prompt(50), prompt(7), prompt(110)], 45, {"do_sample": True, "temperature": 1.5}
    found = answers(*job, seed=1)
    assert sum(type(rows) is tuple for rows in calls) > 35
    monkeypatch.setattr(Replay, "run_on", lambda *_: None)
    monkeypatch.setattr(scheduler_internals, "_LONGEST_RUN", 0)
    assert found == answers(*job, seed=1)


def test_the_scheduler_sees_the_end_token_and_each_page_of_an_answer(model, calls, long_runs):
    with started(model) as (manager, ask):
        tokens = ask(prompt(3), 140)[0].generated_tokens
        assert manager.current_batch < 10
        calls.clear()
        ask(prompt(3) + tokens, 1)
        assert tokens_in(calls) == 143 - 128
        (ended,) = ask(prompt(3), 40, eos_token_id=tokens[5])
    assert ended.generated_tokens == tokens[: tokens.index(tokens[5]) + 1]


def test_a_run_without_the_scheduler_goes_on_through_new_pages(model, long_runs):
    with started(model) as (manager, ask):
        ask(prompt(60), 140)
        assert manager.current_batch == 2


@untraced
def test_an_idle_manager_readies_only_the_next_pages_and_keeps_what_they_hold(model, calls):
    with started(model) as (manager, ask):
        (expected,) = ask(prompt(130), 2)
        packer = manager.packer
        manager.bytes_kept_ready = 3 * 64 * packer.bytes_per_token
        deadline = time.monotonic() + 60
        while packer._resident < 5 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert 5 <= packer._resident < len(packer._tensors[0])
        calls.clear()
        assert ask(prompt(130), 2)[0].logprobs == pytest.approx(expected.logprobs)
        assert tokens_in(calls) == 3


@untraced
def test_the_caller_keeps_its_count_of_threads(model):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torch.ones(1 << 20).sum()
        answers(model, [prompt(3)], 1)
        assert (torch.ones(1 << 20).sum(), torch.get_num_threads()) == (1 << 20, 3)
    finally:
        torch.set_num_threads(threads)


@pytest.fixture
def rows_with_logits(monkeypatch):
    """How many each call of the model gave."""
    counts, call = [], Packer._call

    def called(*arguments):
        counts.append(len(logits := call(*arguments)))
        return logits

    monkeypatch.setattr(Packer, "_call", called)
    return counts


@needs_thrift
def test_one_recording_serves_all_batches_and_only_last_tokens_get_logits(
    model, calls, rows_with_logits
):
    for _ in range(2):
        answers(model, [prompt(3), prompt(20), prompt(200)], 2)
    assert [(type(rows), len(rows)) for rows in calls[3:]] == [(tuple, 1), (tuple, 23), (tuple, 3)]
    assert rows_with_logits[3:] == [1, 2, 3]


class Centered(torch.nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)) - y.mean(0)


class Rolled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).roll(1, 0)


@needs_thrift
@pytest.mark.parametrize("head", [Centered, Rolled])
def test_all_rows_run_to_the_end_where_the_last_steps_mix_them(head, calls):
    plain = llama(num_hidden_layers=1)
    plain.lm_head = head(*plain.lm_head.weight.shape[::-1])
    job = qcompile.compile(plain), [prompt(3), prompt(20)], 1
    expected = answers(*job)
    assert answers(*job) == expected
    assert list(map(type, calls)) == [list, tuple]


def test_a_stream_has_an_output_for_each_token(model, long_runs):
    with started(model) as (_, ask):
        outputs = ask(prompt(3), 8, streaming=True)
    assert [len(output.generated_tokens) for output in outputs] == list(range(1, 9))


CHANGES = {
    "weight": lambda m: m.model.layers[0].mlp.up_proj.weight.data.neg_(),
    "attribute": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 4.0),
    "hook": lambda m: m.model.norm.register_forward_hook(lambda *call: -call[2]),
}


def test_a_replay_never_hides_a_change_from_the_next_request(calls):
    fast = qcompile.compile(llama(num_hidden_layers=1))
    with started(fast) as (_, ask):
        before = ask([5], 4)[0].logprobs
        for name, change in CHANGES.items():
            assert type(calls[-1]) is tuple, name
            calls.clear()
            change(fast)
            after = ask([5], 4)[0].logprobs
            assert type(calls[0]) is list, name
            assert after != before, name
            before = after
    assert tuple not in map(type, calls)


@needs_thrift
def test_after_generate_no_batch_traces(model):
    model.generate(torch.tensor([[5]]), max_new_tokens=1)
    with no_trace():
        answers(model, [prompt(1)])
        answers(model, [prompt(2), prompt(200), prompt(30)], sampling={"do_sample": True})


@untraced
def test_generate_batch_takes_the_offline_budget(model):
    settings = GenerationConfig(max_new_tokens=1, eos_token_id=-1)
    model.generate_batch([prompt(3)], settings, persistent_manager=True)
    budget = model.init_continuous_batching().continuous_batching_config.max_batch_tokens
    assert len(model.generate_batch([prompt(4)], settings)) == 1
    model.destroy_cached_continuous_batching_manager()
    assert budget == qcompile.token_budget("cpu", "offline")


@untraced
def test_an_8_bit_cache_holds_more_tokens_in_the_same_memory():
    plain, room, size = llama(num_hidden_layers=1, head_dim=128).bfloat16(), {}, {}
    for dtype in ("auto", "int8"):
        fast = qcompile.compile(copy.deepcopy(plain), kv_cache_dtype=dtype)
        config = ContinuousBatchingConfig(num_sectors=100, page_size=64)
        manager = fast.init_continuous_batching(continuous_batching_config=config)
        manager.warmup()
        room[dtype] = manager.batch_processor.cache.max_single_request_tokens
        size[dtype] = sum(tensor.nbytes for tensor in manager.packer._tensors)
    assert room["int8"] > 1.9 * room["auto"]
    assert size["int8"] <= size["auto"]


def test_a_seeded_sample_does_not_depend_on_the_batch(model):
    sampling = {"do_sample": True, "temperature": 1.5, "top_k": 20}
    first, *_ = answers(model, [prompt(9), prompt(70), prompt(3)], 8, sampling, seed=1)
    assert answers(model, [prompt(9)], 8, sampling, seed=1) == [first]
    assert answers(model, [prompt(9)], 8, sampling, seed=2) != [first]


def test_samples_follow_the_scores():
    odds = torch.tensor([0, 0.1, 0.6, 0, 0.3, 0])
    tokens = drawn(odds.log().expand(3000, -1), list(map(str, range(3000))))
    shares = torch.tensor(tokens).bincount(minlength=6) / 3000
    assert torch.equal(shares == 0, odds == 0)
    assert (shares - odds).abs().max() < 0.03


@untraced
def test_several_answers_to_one_prompt_each_get_its_keys(model):
    (expected,) = answers(model, [prompt(70)])
    sampling = {"do_sample": True, "top_k": 1, "num_return_sequences": 3}
    assert [tokens for tokens, _ in answers(model, [prompt(70)], 4, sampling)] == [expected[0]] * 3


@untraced
def test_a_sliding_window_keeps_transformers_cache_and_the_report_says_so():
    plain = tiny(transformers.MistralForCausalLM, num_key_value_heads=2, sliding_window=8)
    fast = qcompile.compile(copy.deepcopy(plain))
    assert answers(fast, [prompt(20)]) == answers(plain, [prompt(20)], num_blocks=4)
    assert "own cache, because the model has sliding windows" in str(qcompile.explain(fast))
