"""The paged cache and its operators."""

import collections
import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from generation import LOGITS_ERROR, PROMPT, WIDE, assert_quantized, llama, pair, untraced
from support import error, tiny
from transformers import DynamicCache, LlamaConfig, Qwen2ForCausalLM

import qcompile
from qcompile.formats import pages as reference
from qcompile.kernels.cpu import memory, recycling

ops = torch.ops.qcompile
ROUNDING = {"auto": 1e-6, "int8": 0.01, "fp8_e4m3": 0.04, "fp8_e5m2": 0.08}
DTYPES = [torch.float32, torch.bfloat16, torch.float16, *reference.DTYPES.values()]
CONFIG = LlamaConfig(num_hidden_layers=2)


def empty_cache(dtype, size=32, lengths=(700, 90)):
    """Pages that were used before, in a shuffled table."""
    pages = torch.full((48, 2, 2, 2, 32, size), torch.nan).to(dtype)
    scales = torch.full(pages.shape[:-1], torch.nan) if dtype.itemsize == 1 else None
    table = torch.randperm(48, dtype=torch.int32).view(2, 24)
    return [pages, scales, table, torch.tensor(lengths, dtype=torch.int32), 1]


def filled_cache(dtype, size=32):
    cache = empty_cache(dtype, size, (700, 700))
    ops.cache_append(*cache, torch.randn(2, 2, 700, size), torch.randn(2, 2, 700, size))
    cache[3][1] = 90
    return cache


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("size", [24, 64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_native_pages_have_the_references_values(dtype, size):
    ours = empty_cache(dtype, size, (70, 70))
    theirs, states = (
        copy.deepcopy(ours),
        torch.randn(2, 2, 2, 70, size) * torch.logspace(-3, 3, size),
    )
    ops.cache_append(*ours, *states)
    reference.append(*theirs, *states)
    results = (reference.read(*cache, 70, torch.float32) for cache in (ours, theirs))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("size", [24, 64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_paged_attention_matches_attention_on_the_stored_values(dtype, size):
    cache = filled_cache(dtype, size)
    keys, values = reference.read(*cache, 700, torch.float32)
    for heads, tokens in ((2, 1), (6, 1), (10, 1), (2, 3), (4, 40)):
        query = torch.randn(2, heads, tokens, size)
        keep = torch.arange(700) <= cache[3].view(2, 1, 1, 1) + torch.arange(-tokens, 0)[:, None]
        expected = F.scaled_dot_product_attention(query, keys, values, keep, enable_gqa=True)
        assert error(ops.paged_attention(query, *cache), expected) < 1e-5


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_all_256_codes_convert_as_in_torch(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    pages, scales, *rest = cache = empty_cache(dtype, 256, (1, 1))
    pages[:, :, 0], pages[:, :, 1] = torch.zeros(256).to(dtype), codes
    scales.fill_(1)
    read = ops.paged_attention(torch.zeros(2, 2, 1, 256), *cache)[0, 0, 0]
    finite = codes.float().isfinite()
    assert torch.equal(read[finite], codes.float()[finite])
    assert not read[~finite].isfinite().any()

    # The midpoints test the ties, and the largest value makes the scale 1.
    exact = codes.float()[finite].sort().values
    for values in (exact, (exact[1:] + exact[:-1]) / 2):
        row = F.pad(values, (0, 256 - len(values)), value=torch.finfo(dtype).max)
        ops.cache_append(*cache, torch.zeros(2, 2, 1, 256), row.expand(2, 2, 1, 256))
        assert torch.equal(pages[rest[0][0, 0], 1, 1, 0, 0].float(), row.to(dtype).float())


@pytest.mark.parametrize("dtype", reference.DTYPES.values())
def test_huge_values_do_not_overflow(dtype):
    cache, states = empty_cache(dtype, lengths=(9, 9)), torch.randn(2, 2, 2, 9, 32) * 1e30
    ops.cache_append(*cache, *states)
    assert error(torch.stack(ops.cache_read(*cache, 9, torch.float32)), states) < 0.08


def test_the_thread_count_changes_no_bit():
    cache, query, threads = (
        filled_cache(torch.int8),
        torch.randn(2, 6, 1, 32),
        torch.get_num_threads(),
    )
    results = []
    for count in (3, 1, threads):
        torch.set_num_threads(count)
        results.append(ops.paged_attention(query, *cache))
    assert torch.equal(results[0], results[1])


BAD_ARGUMENTS = {
    "a page past the end": (2, lambda table: table + 47),
    "a negative page": (2, lambda table: -1 - table),
    "a table of int64": (2, lambda table: table.long()),
    "a short table": (2, lambda table: table[:, :2]),
    "too long": (3, lambda lengths: lengths + 2**30),
    "negative length": (3, lambda lengths: -lengths),
    "too few lengths": (3, lambda lengths: lengths[:1]),
    "no scales": (1, lambda scales: None),
    "too few scales": (1, lambda scales: scales[:3]),
    "transposed pages": (0, lambda pages: pages.mT),
    "narrow pages": (0, lambda pages: pages[..., :16].contiguous()),
    "no such layer": (4, lambda layer: 2),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_a_bad_argument_is_an_error(fault):
    cache, x = filled_cache(torch.int8), torch.randn(2, 2, 1, 32)
    position, spoil = BAD_ARGUMENTS[fault]
    cache[position] = spoil(cache[position])
    with pytest.raises((ValueError, IndexError)):
        ops.paged_attention(x, *cache)
    with pytest.raises((ValueError, IndexError)):
        ops.cache_append(*cache, x, x)


def test_the_operators_pass_opcheck():
    cache, x = filled_cache(torch.int8), torch.randn(2, 2, 3, 32)
    cache[1].nan_to_num_()
    torch.library.opcheck(ops.cache_append.default, (*cache, x, x))
    torch.library.opcheck(ops.cache_read.default, (*cache, 700, torch.float32))
    torch.library.opcheck(ops.paged_attention.default, (x, *cache), {"scale": 0.1})
    torch.library.opcheck(ops.reserve.default, ([3, 4], torch.float32, torch.device("cpu")))


def feed(caches, batch, tokens, scale=1.0):
    """Gives each cache the same states, and returns what each gave back for the last layer."""
    for layer in range(2):
        states = torch.randn(2, batch, 2, tokens, 32) * scale
        results = [torch.stack(cache.update(*states, layer)) for cache in caches]
    return results


@pytest.mark.parametrize("kv_cache_dtype", ROUNDING)
def test_it_holds_what_a_dynamic_cache_does(kv_cache_dtype):
    caches = [qcompile.KVCache(CONFIG, kv_cache_dtype=kv_cache_dtype), DynamicCache(config=CONFIG)]
    feed(caches, 3, 70, 1e-3)
    changes = [
        (3, lambda cache: cache.reorder_cache(torch.tensor([2, 0, 0]))),
        (3, lambda cache: cache.crop(-60)),
        (6, lambda cache: cache.batch_repeat_interleave(2)),
        (2, lambda cache: cache.batch_select_indices(torch.tensor([5, 4]))),
    ]
    for batch, change in changes:
        for cache in caches:
            change(cache)
        assert error(*feed(caches, batch, 29)) < ROUNDING[kv_cache_dtype]
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    early = (cache.layers[0].keys[:, :, :30] for cache in caches)
    assert error(*early) < ROUNDING[kv_cache_dtype]


def test_growing_moves_nothing_and_int8_takes_half():
    cache = qcompile.KVCache(CONFIG, kv_cache_dtype="int8")
    feed([cache], 1, 1)
    start = cache.pool.pages.data_ptr()
    feed([cache], 1, 4095)
    assert cache.pool.pages.data_ptr() == start
    assert cache.nbytes == 4096 * 2 * 2 * 2 * (32 + 4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_is_small_and_goes_its_own_way(duplicate):
    cache = qcompile.KVCache(CONFIG, kv_cache_dtype="fp8")
    before = feed([cache], 1, 70)[0]
    twin = duplicate(cache)
    assert torch.equal(feed([twin], 1, 5)[0][..., :70, :], before)
    assert cache.get_seq_length() == 70
    assert len(pickle.dumps(cache)) < 2 * cache.nbytes


def test_an_unknown_dtype_or_device_is_refused():
    with pytest.raises(ValueError, match="use auto, int8, fp8, fp8_e4m3 or fp8_e5m2"):
        qcompile.KVCache(CONFIG, kv_cache_dtype="fp4")
    states = torch.empty(1, 2, 3, 32, device="meta")
    with pytest.raises(ValueError, match="meta cannot hold"):
        qcompile.KVCache(CONFIG, kv_cache_dtype="fp8").update(states, states, 0)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_quantized_model_on_the_cache_follows_eager(kv_cache_dtype):
    fast, eager = pair(llama(num_hidden_layers=1))
    cache, ids = qcompile.KVCache(fast.config, kv_cache_dtype), torch.randint(1, 256, (1, 70))
    logits = [fast(part.clone(), cache=cache).logits for part in ids.split([60, 8, 1, 1], 1)]
    assert error(torch.cat(logits, 1), eager(ids).logits) < LOGITS_ERROR
    assert_quantized(fast)


def test_without_max_model_len_it_outgrows_any_room():
    caches = [qcompile.KVCache(CONFIG, "int8", expected_length=1), DynamicCache(config=CONFIG)]
    for tokens in (100, 28, 1, 500):
        assert error(*feed(caches, 2, tokens)) < ROUNDING["int8"]
        for cache in caches:
            cache.reorder_cache(torch.tensor([1, 1]))
    assert caches[0].pool is not None


def test_short_of_address_space_it_takes_what_it_needs(monkeypatch):
    def scarce(size, reserve=memory.anonymous_pages):
        if size > 2**20:
            raise OSError("no address space")
        return reserve(size)

    monkeypatch.setattr(memory, "anonymous_pages", scarce)
    assert error(*feed([qcompile.KVCache(CONFIG), DynamicCache(config=CONFIG)], 1, 70)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles memory")
@pytest.mark.parametrize("step", [1, 3 << 20], ids=["filled", "with gaps"])
def test_a_cache_gets_the_memory_of_one_that_is_gone_but_none_of_its_data(monkeypatch, step):
    monkeypatch.setattr(recycling, "_spares", collections.deque(maxlen=2))
    monkeypatch.setattr(recycling, "_MOST_KEPT", 6 << 20)

    def reserve(size):
        return torch.ops.qcompile.reserve([size], torch.uint8, torch.device("cpu"))

    size = (10 << 20) + 100
    view = reserve(size)[::step].fill_(7)
    address, other = view.data_ptr(), reserve(size)
    assert other.data_ptr() != address
    del view
    for wanted in (size // 2, size):
        again = reserve(wanted)
        assert again.data_ptr() == address
        assert not again.numpy().any()
        again[::step] = 7
        del again


def each_layer(edit):
    def run(cache):
        for layer in cache.layers:
            edit(layer)

    return run


def evict(cache):
    layer = cache.layers[0]
    layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]


def assign(cache):
    cache.layers[0].keys = cache.layers[0].values


def replace_a_layer(cache):
    cache.layers[0] = DynamicCache([(cache.layers[0].values, cache.layers[0].keys)]).layers[0]


def fork_by_layers(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    cache.reset()
    return twin


def update_by_hand(cache):
    for _ in range(2):
        for index in (1, 0):
            cache.update(*torch.ones(2, 2, 2, 3, 32), index)


def edit_then_pickle(cache):
    cache.layers[0].values.neg_()
    return pickle.loads(pickle.dumps(cache))


USES = {
    "reading": each_layer(lambda layer: layer.keys.sum()),
    "writing in place": each_layer(lambda layer: layer.values[:, :, -3:].neg_()),
    "writing through .data": each_layer(lambda layer: layer.keys.data.mul_(2)),
    "writing through NumPy": each_layer(lambda layer: layer.values.numpy().fill(1)),
    "writing while iterating": lambda cache: [keys.neg_() for keys, *_ in cache] and None,
    "assigning": assign,
    "evicting": evict,
    "a layer's own method": each_layer(lambda layer: layer.reorder_cache(torch.tensor([1, 0]))),
    "replacing a layer": replace_a_layer,
    "selecting by a mask": lambda cache: cache.batch_select_indices(torch.tensor([True, True])),
    "updating by hand": update_by_hand,
    "resetting": lambda cache: cache.reset(),
    "a shallow copy": copy.copy,
    "copies of the layers": fork_by_layers,
    "a pickle after an edit": edit_then_pickle,
    "rebuilding from its items": DynamicCache,
}


def described(cache):
    layers = [(x.get_seq_length(), x.get_max_length(), x.is_initialized) for x in cache.layers]
    return layers, cache.is_sliding, cache.get_seq_length(), list(cache)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("use", USES)
@untraced
def test_it_does_what_a_dynamic_cache_does(use, window, is_compiled):
    sliding = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1}
    eager = tiny(Qwen2ForCausalLM, **WIDE | sliding)
    ours = qcompile.compile(copy.deepcopy(eager)) if is_compiled else eager
    ids, results = torch.randint(1, 256, (2, 22)), []
    for model, kind in ((ours, qcompile.KVCache), (eager, DynamicCache)):
        cache = kind(config=model.config)
        model(ids[:, :20], cache=cache)
        if isinstance(other := USES[use](cache), DynamicCache):
            cache = other
        held = cache.layers[0]
        logits = [model(ids[:, i : i + 1], cache=cache).logits for i in (20, 21)]
        results.append((logits, held.keys, described(cache)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_reading_costs_an_8_bit_cache_nothing():
    cache = qcompile.KVCache(CONFIG, "int8")
    feed([cache], 1, 10)
    pages, size = cache.pool.pages, cache.nbytes
    assert [keys.shape[2] for keys, *_ in cache] == [10, 10]
    feed([cache], 1, 1)
    assert cache.pool.pages is pages
    assert cache.nbytes == size


def test_gradients_pass_through_the_cache_as_in_eager():
    fast, eager = pair(llama(num_hidden_layers=1))
    gradients = []
    for model, kind in ((fast, qcompile.KVCache), (eager, DynamicCache)):
        cache = kind(config=model.config)
        eager(PROMPT, cache=cache)
        with torch.enable_grad():
            past = cache.layers[0].keys.requires_grad_()
            model(PROMPT, cache=cache)
            model(PROMPT, cache=cache).logits.square().sum().backward()
        gradients.append((past.grad, model.model.layers[0].self_attn.k_proj.weight.grad))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)


@untraced
def test_a_call_that_fails_leaves_the_pages_as_they_were():
    model = qcompile.compile(llama())
    cache = qcompile.KVCache(model.config)
    model(PROMPT, cache=cache)
    failing = model.model.layers[0].register_forward_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        model(PROMPT, cache=cache)
    with pytest.raises(ValueError, match="holds 1 sequences, got 2"):
        model(PROMPT.repeat(2, 1), cache=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [20, 20]
