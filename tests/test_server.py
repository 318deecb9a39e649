"""`qcompile serve`, as the official client sees it."""

import asyncio
import http.client
import json
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generation import llama, untraced
from served import LIMIT, ask, openai, save_model, server
from support import tiny

import qcompile
from qcompile.cli import main
from qcompile.integrations.server import engine
from qcompile.integrations.server.joining import JoiningQueue
from qcompile.integrations.server.stops import StopFilter


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def status_of(client, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=100)
    text = json.dumps(body) if isinstance(body, dict | list) else body
    headers = {"Content-Type": "application/json"}
    connection.request("GET" if body is None else "POST", path, text, headers)
    with connection.getresponse() as response:
        return response.status


def check_answers(client, name):
    model, tokenizer = qcompile.load(name), transformers.AutoTokenizer.from_pretrained(name)
    # Up to 17 tokens, `generate()` computes a prompt's attention as a batch does.
    inputs = tokenizer("Once upon a time", return_tensors="pt")
    ways = [
        ({}, {}),
        ({"temperature": 0}, {}),
        ({"frequency_penalty": -0.9}, {"repetition_penalty": 0.1}),
        ({"temperature": 0.9, "top_p": 0.8}, {"do_sample": True, "temperature": 0.9, "top_p": 0.8}),
    ]

    def complete(settings):
        request = {"model": name, "prompt": "Once upon a time", "max_tokens": 12, "seed": 5}
        return client.completions.create(**request, **settings).choices[0].text

    with ThreadPoolExecutor(len(ways)) as pool:
        texts = list(pool.map(complete, [asked for asked, _ in ways]))
    for text, (_, settings) in zip(texts, ways, strict=True):
        torch.manual_seed(5)
        tokens = model.generate(**inputs, max_new_tokens=12, **settings)[0, -12:]
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert len(set(texts)) == 3


def check_chat(client, name):
    whole, reason = ask(client, name, "Hello", max_tokens=12)
    assert reason == "length"
    stop = whole[20:32]
    for stream in (False, True):
        assert ask(client, name, "Hello", max_tokens=12, stream=stream) == (whole, "length")
        stopped = ask(client, name, "Hello", max_tokens=99, stream=stream, stop=["never", stop])
        assert stopped == (whole[:20], "stop")
        # The answer ends with the start of a stop string.
        unmet = ask(client, name, "Hello", max_tokens=12, stream=stream, stop=whole[-3:] + "never")
        assert unmet == (whole, "length")
    assert ask(client, name, "Hello", max_tokens=2, logit_bias={"17": 100})[0] == "!!"
    usage = client.completions.create(model=name, prompt="a " * 200, max_tokens=999).usage
    assert usage.total_tokens == LIMIT
    assert (
        client.responses.create(model=name, input="Hello", max_output_tokens=12).output_text
        == whole
    )


def check_refusals(client, name):
    hello = {"messages": [{"role": "user", "content": "Hello"}]}
    long = {"messages": [{"role": "user", "content": "a " * LIMIT}]}
    bodies = ["{", [], {}, {"messages": 3}, {"messages": [{}]}, {"messages": []}, long]
    faults = {
        "model": "another/model", "max_tokens": 0, "temperature": -1, "top_p": 2, "stop": [3],
        "logit_bias": {"999999": 1}, "frequency_penalty": -2, "seed": [], "unknown": 1,
        "generation_config": '{"custom_generate": "another/model"}',
    }  # fmt: skip
    for body in [*bodies, *(hello | {field: value} for field, value in faults.items())]:
        for each in (body, body | {"stream": True}) if isinstance(body, dict) else (body,):
            assert 400 <= status_of(client, "/v1/chat/completions", each) < 500, each
    assert status_of(client, "/v1/completions", {"prompt": ""}) == 400
    assert status_of(client, "/load_model", {"model": "another/model"}) == 404
    assert status_of(client, "/reset", {}) == 404
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, name, "a " * LIMIT)
    assert f"at most {LIMIT}" in refusal.value.body["message"]
    assert [model.id for model in client.models.list()] == [name]


def test_the_server_refuses_bad_requests_answers_good_ones_and_ends_on_sigterm(name):
    """In one test, since a server takes seconds to start."""
    with server(name) as (process, client):
        assert status_of(client, "/health") == 200
        check_refusals(client, name)
        check_chat(client, name)
        check_answers(client, name)
        process.terminate()
        assert process.wait(60) == 0


@untraced
def test_a_request_that_is_broken_off_frees_its_pages(name):
    model, results = qcompile.compile(llama(num_hidden_layers=1)), queue.Queue()
    with pytest.warns(UserWarning, match="max_model_len"):
        runner = engine._text_runner(model, None, lambda *sent: results.put(sent))
    manager = runner.manager
    try:
        runner.generate(1, {"input_ids": [3, 4, 5]}, {"max_new_tokens": 2000}, True)
        results.get(timeout=60)
        runner.cancel(1)
        runner.generate(2, {"input_ids": [3, 4, 5]}, {"max_new_tokens": 2}, False)
        while not (finished := results.get(timeout=60)[2]):
            pass
        assert [number for number, _ in finished] == [2]
        assert not manager._allocator.block_table
        assert not manager.choosers
    finally:
        manager.stop(hard_stop=True)


@untraced
def test_a_model_that_cannot_be_batched_answers_one_request_at_a_time():
    model = tiny(transformers.MistralForCausalLM, num_key_value_heads=2, sliding_window=8)
    expected, results = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4), queue.Queue()
    runner = engine._text_runner(qcompile.compile(model), None, lambda *sent: results.put(sent))
    runner.generate(1, {"input_ids": [3, 4, 5]}, {"max_new_tokens": 4}, False)
    assert results.get(timeout=60)[2] == [(1, expected[0, 3:].tolist())]


def test_a_stop_string_is_found_however_the_text_is_cut():
    text = "one aab, two aaab: three"
    for size in range(1, len(text)):
        stops = StopFilter(["aaab", "three"])
        pieces = [stops.feed(text[i : i + size]) for i in range(0, len(text), size)]
        assert "".join(pieces) + stops.flush() == "one aab, two "


def test_text_that_arrives_together_is_one_chunk_of_its_own_kind():
    class Reasoning(str):
        pass

    async def stream():
        joining = JoiningQueue(items := asyncio.Queue())
        for item in (Reasoning("a"), Reasoning("b"), "c", "d"):
            joining.put_nowait(item)
        early = [await items.get(), await items.get()]
        for item in ("e", "f", None):
            joining.put_nowait(item)
        return [*early, await items.get(), await items.get()]

    found = asyncio.run(asyncio.wait_for(stream(), 60))
    assert found == ["ab", "cd", "ef", None]
    assert list(map(type, found[:3])) == [Reasoning, str, str]


def test_a_port_that_is_taken_is_an_error_before_any_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "no/model", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
