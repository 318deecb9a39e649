"""Counts what happens around the kernels, where a GPU would lose its time."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from gpu_route import DEVICE, moved, without_code_generation
from support import INT8_ERROR, Apply, compiled, error, mlp, rewritten, tiny
from test_architectures import ARCHITECTURES, inputs_for, perturbed
from torch._inductor import compile_fx
from torch._inductor.utils import run_and_get_code

import qcompile
from qcompile.compiler import replaying
from qcompile.formats import pages
from qcompile.weights import store

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")

WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
PAGE_COUNT = 37
"""No other tensor has this size."""


def llama(**settings):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"intermediate_size": 64, "vocab_size": 64, "eos_token_id": None}
    return tiny(transformers.LlamaForCausalLM, **sizes | settings).to(DEVICE)


def generate(model, ids, tokens=4, **settings):
    ids = torch.tensor(ids, device=DEVICE)
    settings |= {"attention_mask": (ids != 0).long(), "max_new_tokens": tokens}
    return model.generate(ids, **WITH_LOGITS, **settings)


def error_of(output, model):
    """Against the float model's logits for the same text."""
    with torch.compiler.set_stance("force_eager"):
        ids, mask = output.sequences[:, :-1], (output.sequences[:, :-1] != 0).long()
        mask[:, -len(output.logits) :] = 1
        positions = (mask.cumsum(1) - 1).clamp_min(0)
        expected = model(ids, attention_mask=mask, position_ids=positions).logits
    return error(torch.stack(output.logits, 1), expected[:, -len(output.logits) :])


@pytest.fixture
def launches(monkeypatch):
    from qcompile.kernels.triton import attention, launching, linear

    counts = Counter()

    def counted(program, *arguments, **settings):
        counts[program.__name__] += 1
        launching.launch(program, *arguments, **settings)

    for module in (attention, linear):
        monkeypatch.setattr(module, "launch", counted)
    return counts


def allocations(code):
    return " ".join(re.findall(r"empty_strided\w*\((\(.*?\))", code))


def test_a_decoding_step_is_one_graph_that_copies_no_pool_and_hashes_no_weight(
    monkeypatch, as_on_a_gpu, launches
):
    model = llama(num_hidden_layers=2, num_key_value_heads=2, tie_word_embeddings=True)
    qcompile.compile(model, kv_cache_dtype="int8", max_model_len=64 * PAGE_COUNT)
    _, codes = run_and_get_code(generate, model, [[5]], 1)
    assert len(codes) == 1
    assert codes[0].count("triton_append.default(") == 2
    assert not re.search(r"2, 2, 2, 64", allocations(codes[0]))
    launches.pop("merge", None)
    # In each layer, 4 roundings serve 7 weights, and the gate shares its product's launch.
    assert launches == {"round_tokens": 9, "multiply": 13, "append": 2, "attend": 2}

    hashed = []
    monkeypatch.setattr(store, "content_hash", hashed.append)
    output = generate(model, [[5]], 5)
    assert not hashed
    assert sum(graph.replays for graph in as_on_a_gpu) >= 4
    assert len(as_on_a_gpu) == 1
    assert 0 < error_of(output, model) < 0.04


def test_appending_in_plain_torch_copies_no_pool():
    def step(pool, scales, table, lengths, key):
        pages.append(pool, scales, table, lengths, 1, key, key)
        return pool[table, 1].float() * scales[table, 1, ..., None]

    pool = torch.zeros(PAGE_COUNT, 2, 2, 2, 16, 8, dtype=torch.int8)
    cache = pool, torch.zeros(pool.shape[:-1]), torch.zeros(1, 1).int(), torch.ones(1).int()
    _, (code,) = run_and_get_code(torch.compile(step), *moved((*cache, torch.randn(1, 2, 1, 8))))
    assert allocations(code)
    assert not re.search(rf"\({PAGE_COUNT},", allocations(code))


@torch._functorch.config.patch(enable_autograd_cache=False)
def test_packed_weights_are_static_inputs_whose_addresses_outlast_an_update(monkeypatch):
    graphs, real = [], compile_fx.compile_fx

    def spy(module, inputs, **settings):
        fixed = [x for i, x in enumerate(inputs) if i in settings["static_input_idxs"]]
        graphs.append([x.dtype for x in fixed].count(torch.int8))
        return compile_fx.compile_fx_inner(module, inputs, **settings)

    def addresses():
        watch = model[0].weight.untyped_storage().qcompile_watch
        return [folded.constant.data_ptr() for folded in watch.constants.values()]

    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda *a, **k: real(*a, **k | {"inner_compile": spy})
    )
    model, x, seen = mlp().to(DEVICE), torch.randn(5, 64, device=DEVICE), []
    fast = torch.compile(model, backend="qcompile", mode="reduce-overhead")
    for _ in range(2):
        assert 0 < error(fast(x), model(x)) < INT8_ERROR
        seen.append(addresses())
        model[0].weight.data.neg_()
    assert graphs == [2]
    assert seen[0] == seen[1]
    assert [site.kernel for site in rewritten(model)] == ["triton_w8a8"] * 2


def test_new_sizes_compile_nothing_more(monkeypatch):
    without_code_generation(monkeypatch)
    model, counts = qcompile.compile(mlp().to(DEVICE)), torch._dynamo.utils.counters["aot_autograd"]
    model(torch.randn(2, 2, 64, device=DEVICE))
    before = counts["total"]
    for shape in ((2, 7), (3, 11), (4, 6)):
        model(torch.randn(*shape, 64, device=DEVICE))
    assert counts["total"] == before > 0


@pytest.mark.parametrize("cache", ["auto", "int8", "fp8_e4m3", "fp8_e5m2", "static"])
def test_decoding_replays_a_graph_with_each_cache(cache, monkeypatch, as_on_a_gpu):
    without_code_generation(monkeypatch)
    settings = {}
    if cache == "static":
        settings = {
            "cache_implementation": "static",
            "compile_config": transformers.CompileConfig(),
        }
        settings["compile_config"]._compile_all_devices = True
    model = qcompile.compile(llama(), kv_cache_dtype="auto" if settings else cache)
    output = generate(model, [[0, 4, 5], [6, 7, 8]], **settings)
    assert [graph.replays for graph in as_on_a_gpu] == [2]
    # Each step is compared, so one that ran in float would show.
    steps = [output.__class__(output.sequences[:, :-1], logits=output.logits[-2:-1]), output]
    assert all(1e-4 < error_of(step, model) < 0.06 for step in steps)
    assert bool(rewritten(model, "attention")) == (cache != "static")


def test_a_loaded_model_holds_its_packed_weights_once(tmp_path, monkeypatch, as_on_a_gpu):
    without_code_generation(monkeypatch)
    model = llama(tie_word_embeddings=True)
    qcompile.save(qcompile.compile(model.cpu()), tmp_path)
    loaded = qcompile.load(tmp_path).to(DEVICE)
    assert 0 < error_of(generate(loaded, [[5]]), model.to(DEVICE)) < 0.04
    assert {graph.replays for graph in as_on_a_gpu} == {3}
    assert not any(hasattr(x.untyped_storage(), "qcompile_watch") for x in loaded.parameters())


def test_a_replay_follows_its_inputs_and_weights_in_any_thread(monkeypatch, as_on_a_gpu):
    without_code_generation(monkeypatch)
    model = mlp().to(DEVICE)
    fast, inputs = compiled(model), torch.randn(4, 2, 64, device=DEVICE)

    @torch.no_grad()
    def decode():
        with replaying.repeating():
            return torch.stack([fast(x.clone()) for x in inputs])

    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            assert 0 < error(pool.submit(decode).result(), model(inputs)) < INT8_ERROR
        model[0].weight.data.neg_()
    assert [graph.replays for graph in as_on_a_gpu] == [7]


def test_only_the_latest_recordings_are_kept(as_on_a_gpu):
    inputs = replaying.Inputs([0], [], [], [])
    run = replaying.Replayer(lambda cache: [cache.add_(1) * 2], inputs, torch.device(DEVICE))
    caches = [torch.zeros(1, device=DEVICE) for _ in range(replaying.MOST_GRAPHS + 1)]
    with replaying.repeating():
        for cache in caches:
            assert [float(run(cache)[0]) for _ in range(3)] == [2, 4, 6]
        for cache in (caches[1], caches[0]):
            run(cache)
    assert [graph.replays for graph in as_on_a_gpu[:2]] == [2, 3]


def test_a_cache_of_another_size_at_the_same_address_is_recorded_anew(monkeypatch, as_on_a_gpu):
    without_code_generation(monkeypatch)
    model = Apply(lambda self, x, cache: self.mlp(x) + cache.add_(1).sum(0), mlp=mlp()).to(DEVICE)
    fast, memory = compiled(model, dynamic=True), torch.zeros(9, device=DEVICE)
    with replaying.repeating():
        for size in (5, 5, 9, 9):
            fast(torch.randn(2, 64, device=DEVICE), memory[:size].detach())
    assert memory.tolist() == [4] * 5 + [2] * 4
    assert len(as_on_a_gpu) == 2


def test_a_graph_that_may_wait_for_the_device_is_not_replayed(monkeypatch, as_on_a_gpu):
    without_code_generation(monkeypatch)
    model = Apply(lambda self, x: torch.linalg.inv(self.mlp(x)[:, :2]), mlp=mlp()).to(DEVICE)
    fast, x = compiled(model), torch.randn(2, 64, device=DEVICE)
    with replaying.repeating():
        assert all(torch.equal(fast(x), fast(x)) for _ in range(2))
    assert not as_on_a_gpu
    assert "cannot be replayed as a CUDA graph, because" in str(qcompile.explain(model))


QUICK = {"Gemma2Model", "GPT2Model", "BertModel"}
"""The interpreter is slow, and these have each kind of norm and branch."""


@pytest.mark.parametrize(
    ("name", "settings"),
    [pytest.param(*a[:2], id=a[0]) for a in ARCHITECTURES if DEVICE == "cuda" or a[0] in QUICK],
)
def test_architectures(name, settings, monkeypatch):
    # Even on a GPU, Inductor would take a quarter of an hour for them all.
    monkeypatch.setitem(qcompile.compiler.handing_over.COMPILERS, DEVICE, "aot_eager")
    model = perturbed(tiny(getattr(transformers, name), **settings)).to(DEVICE)
    inputs = moved(inputs_for(model))
    assert 0 < error(compiled(model)(**inputs)[0], model(**inputs)[0]) < 0.05
    assert {site.kernel for site in rewritten(model)} == {"triton_w8a8"}
