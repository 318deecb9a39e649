"""One call is the warm-up, and a trace holds up no other thread."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generation import PROMPT, assert_quantized, generate, llama
from support import INT8_ERROR, Apply, as_written, error, mlp, rewritten
from traces import needs_thrift, no_trace

import qcompile

PADDED = torch.tensor([[0, 0, 0, 7, 8], [3, 4, 5, 6, 7], [0, 9, 8, 7, 6]])


def going_on(model, keep):
    first = generate(model, return_dict_in_generate=True)
    return generate(model, torch.cat([first.sequences, PROMPT], 1), cache=keep(first.cache))


def with_threads(model):
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        generate(model)
    finally:
        torch.set_num_threads(before)


def with_stop_strings(model):
    tokenizer = transformers.ByT5Tokenizer()
    return generate(model, stop_strings=["a"], tokenizer=tokenizer)


def in_a_batch(model):
    settings = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, do_sample=False)
    results = model.generate_batch([[3, 4, 5], [6], [7, 8, 9]], settings, progress_bar=False)
    assert [len(result.generated_tokens) for result in results.values()] == [3, 3, 3]


REQUESTS = {
    "a prompt": generate,
    "one token": lambda model: generate(model, torch.tensor([[5]]), max_new_tokens=1),
    "a long prompt": lambda model: generate(model, torch.arange(3, 203)[None]),
    "padding": lambda model: generate(model, PADDED, attention_mask=(PADDED > 0).long()),
    "beams": lambda model: generate(model, num_beams=3),
    "samples": lambda model: generate(model, do_sample=True, num_return_sequences=2),
    "stop strings": with_stop_strings,
    "scores": lambda model: generate(model, output_scores=True, return_dict_in_generate=True),
    "prompt lookup": lambda model: generate(model, PROMPT.repeat(1, 2), prompt_lookup_num_tokens=3),
    "a kept cache": lambda model: going_on(model, lambda cache: cache),
    "a copied cache": lambda model: going_on(model, copy.deepcopy),
    "more threads": with_threads,
    "inference mode": torch.inference_mode()(generate),
}


@needs_thrift
@pytest.mark.parametrize("first", ["one token", "padding"])
def test_after_any_generate_no_other_traces(first):
    model = qcompile.compile(llama(num_hidden_layers=1, vocab_size=384))
    REQUESTS[first](model)
    traced = []
    for name, request in REQUESTS.items():
        try:
            with no_trace():
                request(model)
        except AssertionError:
            traced.append(name)
    assert not traced
    assert_quantized(model)


@needs_thrift
def test_after_generate_a_continuous_batch_does_not_trace():
    generate(model := qcompile.compile(llama(num_hidden_layers=1)))
    with no_trace():
        in_a_batch(model)


@needs_thrift
def test_after_one_encode_no_other_traces():
    from sentence_transformers import SentenceTransformer

    model = qcompile.compile(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))
    model.encode("One sentence.")
    with no_trace():
        model.encode(["Short.", "A rather longer sentence than that."] * 20, batch_size=7)
        model.encode_query("What is asked?")
        model.encode_document(["What answers.", "Or not."])
        model.encode("", prompt="query: ", normalize_embeddings=True)
    assert len(rewritten(model)) >= 36


@needs_thrift
def test_after_one_transcription_no_other_traces():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny", encoder_layers=1, decoder_layers=1
    )
    sound = torch.randn(2, 80, 3000)
    qcompile.compile(model).generate(sound[:1].clone(), language="en", max_new_tokens=2)
    with no_trace():
        model.generate(sound[:1].clone(), max_new_tokens=3)
        model.generate(sound, max_new_tokens=3, return_timestamps=True)
    assert qcompile.explain(model).coverage > 0.9


def with_a_break(x):
    torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize("after", [torch.relu, with_a_break])
def test_a_call_that_has_a_graph_goes_on_while_another_thread_traces(after, monkeypatch):
    model = qcompile.compile(Apply(lambda m, x: after(m.layers(x)) + 1, layers=mlp()))
    x, is_tracing, is_served = torch.randn(5, 64), threading.Event(), threading.Event()
    expected, canonicalize = model(x), qcompile.backend.canonicalize

    def wait_within_the_trace(graph):
        is_tracing.set()
        assert is_served.wait(60)
        canonicalize(graph)

    monkeypatch.setattr(qcompile.backend, "canonicalize", wait_within_the_trace)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(torch.no_grad()(model), x[None])
        assert is_tracing.wait(60)
        result = model(x)
        is_served.set()
    assert torch.equal(result, expected)
    assert torch.equal(other.result()[0], expected)


def test_the_stances_decide_what_a_call_with_no_graph_does():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    quantized, plain = model(x), as_written(model, x[None])
    assert 0 < error(quantized, plain[0]) < INT8_ERROR
    with no_trace(), torch.compiler.set_stance("eager_on_recompile"):
        assert torch.equal(model(x), quantized)
        assert torch.equal(model(x[None]), plain)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model(x), quantized)
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            model(x[None])
