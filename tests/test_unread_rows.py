"""Rows that cannot reach an output are not computed, and that changes no bit of any output."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import Apply, as_written, compiled, error, tiny
from torch import nn

import qcompile
from qcompile.compiler import partitioning
from qcompile.kernels.cpu.provider import NativeProvider
from qcompile.program.checking import Checked
from qcompile.program.provider import REFERENCE
from qcompile.program.steps.attention import Attention
from qcompile.program.steps.linear import Linear
from qcompile.program.steps.norm import Norm

WIDTH, LENGTH = 64, 60
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def computed(monkeypatch):
    """Checks each call against the program that skips nothing, and keeps the latest one's counts.

    Those are the rows that each linear step computes. Stale memory could hide a row that is wrongly
    skipped, so the references run too, with NaN in such rows.
    """
    whole, counts = {}, []
    skip, load = partitioning.skip_unread_rows, NativeProvider.load

    def remembering(program):
        whole[skipping := skip(program)] = program
        return skipping

    def poisoning(step, compute):
        compute(step)
        if isinstance(step, Linear):
            counts.append(len(step.input) if step.wanted is None else int(step.wanted.sum()))
            outputs = [step.normed, *(branch.output for branch in step.branches)]
        else:
            outputs = [step.output.transpose(1, 2) if isinstance(step, Attention) else step.output]
        for output in outputs:
            if output is not None and step.wanted is not None:
                output[~step.wanted] = math.nan

    def checking_load(provider, program):
        def run(constants, *arguments):
            assert Checked(program).check_sizes(tuple(arguments[0]))
            found = load(provider, program)(constants)(*arguments)
            assert_same(found, load(provider, whole[program])(constants)(*arguments))
            expected = REFERENCE.load(whole[program])(constants)(*arguments)
            counts.clear()
            assert_same(REFERENCE.load(program)(constants)(*arguments), expected)
            return found

        return lambda constants: functools.partial(run, constants)

    monkeypatch.setattr(partitioning, "skip_unread_rows", remembering)
    monkeypatch.setattr(NativeProvider, "load", checking_load)
    for kind in (Linear, Norm, Attention):
        monkeypatch.setattr(kind, "compute", functools.partialmethod(poisoning, kind.compute))
    return counts


def padding(*lengths):
    return torch.arange(LENGTH) < torch.tensor(lengths)[:, None]


def odd_masks():
    """Padding on the left, gaps, an empty sequence, no padding and nothing but padding."""
    right = padding(LENGTH, 7, 50)
    gaps = torch.rand(3, LENGTH) < 0.4
    return [right.flip(1), gaps, padding(9, 0, 1), right | True, right & False]


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None])


def for_each_query(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None] & mask[:, None, :, None])


def causal(mask):
    positions = torch.arange(mask.shape[1])
    return mask[:, None, None] & (positions <= positions[:, None])


def by_hand(hide):
    return lambda q, k, v, mask: hide(q @ k.mT / 4, mask).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.attend = nn.LayerNorm(WIDTH), attend

    def forward(self, x, mask):
        heads = (f(x).unflatten(2, (4, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = self.attend(*heads, mask).transpose(1, 2).flatten(2)
        return self.norm(x + self.out(y))


def encoder(read, attend=fused):
    def forward(m, x, mask):
        return read(m.second(m.first(x, mask), mask), mask)

    return Apply(forward, first=Block(attend), second=Block(attend))


def tokens(mask):
    return torch.randn(*mask.shape, WIDTH)


def first(x, _):
    return x[:, 0] * 2


def mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def last_kept(mask):
    return mask.sum(1) - 1


ALL, KEPT = 3 * LENGTH, LENGTH + 7 + 50
# How the result is read, and how many rows the first and the last linear step then compute.
READERS = {
    "first": (first, KEPT, 3),
    "last three": (lambda x, _: x[:, -3:].sum(1), KEPT + 6, 9),
    "some channels": (lambda x, _: x[:, 5, 8:24] * 2, KEPT, 3),
    "both ends": (lambda x, _: x[:, 0] + x[:, -1], KEPT + 2, 6),
    "index": (lambda x, mask: x[torch.arange(3), last_kept(mask)], KEPT, 3),
    "shared index": (lambda x, _: x[:, torch.arange(2) - 1], KEPT + 2, 6),
    "gather": (
        lambda x, mask: x.gather(1, mask.long().argmax(1)[:, None, None].expand(-1, 1, WIDTH)),
        KEPT,
        3,
    ),
    "mean": (mean, KEPT, KEPT),
    "mean of quotients": (lambda x, mask: mean(x / x.abs().sum(2, True), mask), KEPT, KEPT),
    "max": (
        lambda x, mask: x.masked_fill(~mask[..., None].expand_as(x), -math.inf).amax(1),
        KEPT,
        KEPT,
    ),
    "mean of the padding": (lambda x, mask: mean(x, ~mask), ALL, ALL - KEPT),
    "everything": (lambda x, _: x, ALL, ALL),
    "first and everything": (lambda x, _: (x[:, 0] * 2, x), ALL, ALL),
    "mean without a mask": (lambda x, _: x.mean(1), ALL, ALL),
    "first channel": (lambda x, _: x[..., 0] * 2, ALL, ALL),
    "first sequence": (lambda x, _: x[0] * 2, ALL, ALL),
    "index from the result": (lambda x, _: x[torch.arange(3), x[..., 0].argmax(1)], ALL, ALL),
    "mask of the channels": (lambda x, mask: x[..., :LENGTH] * mask[:, None], ALL, ALL),
    "first of a running sum": (lambda x, _: x.cumsum(0)[:, 0] * 2, ALL, ALL),
}


@pytest.mark.parametrize("name", READERS)
def test_only_rows_that_reach_an_output_are_computed(name, computed):
    read, *expected = READERS[name]
    fast, mask = compiled(encoder(read), dynamic=False), padding(LENGTH, 7, 50)
    fast(tokens(mask), mask)
    assert [computed[0], computed[-1]] == expected
    for mask in odd_masks():
        fast(tokens(mask), mask)


def filling(value, shape=lambda mask: mask[:, None, None]):
    return by_hand(lambda scores, mask: scores.masked_fill(~shape(mask), value))


LOWEST = torch.finfo(torch.float32).min
ATTENTIONS = {
    "lowest": (filling(LOWEST), KEPT),
    "a billion": (filling(-1e9), KEPT),
    "causal": (filling(LOWEST, causal), KEPT),
    "added": (by_hand(lambda x, mask: x + (1 - mask[:, None, None].float()) * LOWEST), KEPT),
    "for each query": (for_each_query, KEPT),
    "too little to hide": (filling(-5.0), ALL),
    "adds too little": (by_hand(lambda x, mask: x - 5 * (~mask[:, None, None]).float()), ALL),
    "none": (lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v), ALL),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_padding_is_skipped_where_attention_hides_it(name, computed):
    """A finite mask hides nothing from a query that sees no key, as some odd masks have."""
    attend, expected = ATTENTIONS[name]
    fast, mask = compiled(encoder(first, attend), dynamic=False), padding(LENGTH, 7, 50)
    fast(tokens(mask), mask)
    assert computed[0] == expected
    for mask in odd_masks():
        fast(tokens(mask), mask)


def logits(m, ids, mask):
    return m.model(ids, attention_mask=mask, use_cache=False).logits


def pooled(m, ids, mask):
    return mean(m.model(ids, mask)[0], mask)


MODELS = [
    ("BertForSequenceClassification", {}, logits),
    ("ModernBertForSequenceClassification", {"pad_token_id": 0, "local_attention": 8}, logits),
    ("MPNetModel", {}, pooled),
    ("T5EncoderModel", {"d_kv": 16}, pooled),
    ("Qwen3ForSequenceClassification", DECODER, logits),
]


@pytest.mark.parametrize(("name", "settings", "forward"), MODELS, ids=[m[0] for m in MODELS])
def test_transformers_models_run_packed_at_any_size(name, settings, forward, computed):
    model = qcompile.compile(Apply(forward, model=tiny(getattr(transformers, name), **settings)))
    for mask in (padding(LENGTH, 7, 50), padding(2, 1, 9, 30, 11)[:, :31].clone()):
        ids = torch.randint(3, 256, mask.shape) * mask
        assert error(model(ids, mask.long()), as_written(model, ids, mask.long())) < 0.1
        assert max(computed) == mask.sum()


def test_a_vision_transformer_finishes_only_its_class_token(computed):
    model = tiny(transformers.ViTForImageClassification, image_size=32, patch_size=8)
    qcompile.compile(model)(torch.randn(2, 3, 32, 32))
    assert computed[-5:] == [2 * 17, 2, 2, 2, 2]


def test_prefill_finishes_only_its_last_token(computed):
    model = qcompile.compile(tiny(transformers.LlamaForCausalLM, **DECODER))
    model.generate(torch.randint(3, 256, (2, LENGTH)), max_new_tokens=1)
    assert computed[4:9] == [2 * LENGTH, 2, 2, 2, 2]


def test_the_count_of_last_tokens_may_vary_between_calls(computed):
    model = Apply(
        lambda m, x, mask, wanted: m.head(m.encoder(x, mask)[:, -len(wanted) :]),
        encoder=encoder(lambda x, _: x),
        head=nn.Linear(WIDTH, WIDTH),
    )
    fast, mask = compiled(model, dynamic=True), padding(LENGTH, 7, 50).flip(1)
    for count in (2, 5):
        fast(tokens(mask), mask, torch.empty(count))
        assert computed[-3:] == [3 * count] * 3
    assert qcompile.explain(model).graphs == 1


def test_encode_skips_padding_unless_it_or_a_hook_reads_tokens(computed):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(MINILM, config_kwargs={"num_hidden_layers": 1})
    texts = ["Berlin?", "Berlin has 3.5 million inhabitants, or so they say."]
    expected = model.encode(texts, output_value=None)
    mask = torch.stack([features["attention_mask"] for features in expected])
    pooled = qcompile.compile(model).encode(texts, convert_to_tensor=True)
    assert set(computed) == {int(mask.sum())}
    for found, wanted, own in zip(
        model.encode(texts, output_value=None), expected, pooled, strict=True
    ):
        assert error(found["token_embeddings"], wanted["token_embeddings"]) < 0.05
        assert torch.equal(found["sentence_embedding"], own)
    seen = []
    model.register_forward_hook(lambda _, __, features: seen.extend(features))
    model.encode(texts)
    assert "token_embeddings" in seen


def test_a_hook_gets_all_its_rows(computed):
    model, mask, seen = encoder(first), padding(LENGTH, 7, 50), []
    model.first.register_forward_hook(lambda _, __, output: seen.append(output))
    x = tokens(mask)
    model(x, mask), compiled(model)(x, mask)
    assert error(seen[1][~mask], seen[0][~mask]) < 0.03
    assert (computed[0], computed[-1]) == (ALL, 3)


def test_a_sequence_has_the_same_bits_in_any_batch_and_on_any_threads():
    model, mask = encoder(mean), padding(*[LENGTH, 20, 9, 41, 33, 7, 58] * 3)
    fast, x, threads = compiled(model, dynamic=True), tokens(mask), torch.get_num_threads()
    expected = fast(x, mask)
    assert "skip unread rows" in str(qcompile.explain(model))
    assert torch.equal(fast(x[1:3, :20].clone(), mask[1:3, :20].clone()), expected[1:3])
    try:
        # With many threads, there are too few tokens for each to take whole sequences.
        for count in (1, 2, 3, 9):
            torch.set_num_threads(count)
            fast(x * math.nan, mask)
            assert torch.equal(fast(x, mask), expected)
    finally:
        torch.set_num_threads(threads)


def test_an_exported_program_skips_rows_too():
    model, mask = encoder(first), padding(LENGTH, 7, 50)
    x = tokens(mask)
    exported = qcompile.export(model, (x, mask))
    assert '"kind":"Clear"' in exported.graph_module.code
    assert torch.equal(exported.module()(x, mask), compiled(model)(x, mask))
    one = x[:1, :1].clone(), mask[:1, :1].clone()
    assert error(exported.module()(*one), model(*one)) < 0.03


def test_an_index_out_of_range_is_still_an_error():
    model = encoder(lambda x, mask: x[torch.arange(3), mask.sum(1)])
    with pytest.raises(IndexError, match=f"{LENGTH} is out of bounds"):
        compiled(model)(tokens(mask := padding(LENGTH, 7, 50)), mask)
