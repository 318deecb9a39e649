"""What the tests of generation share: a small Llama, and a comparison with eager."""

import copy
import functools

import torch
import transformers
from support import error, rewritten, tiny

import qcompile

SETTINGS = {"initializer_range": 0.1, "pad_token_id": 0, "eos_token_id": None}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2, **SETTINGS}
"""Any narrower, and the layers that make keys and values would stay in float."""

LOGITS_ERROR = 0.06
"""Up to fifteen int8 products of about 1% each, in a model whose attention amplifies them."""

PROMPT = torch.arange(3, 23)[None]


def untraced(test):
    """For a test of what happens around the graphs, which is exact and quick without them."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with torch.compiler.set_stance("force_eager"):
            test(*args, **kwargs)

    return run


def llama(**settings):
    return tiny(transformers.LlamaForCausalLM, **WIDE | settings)


def pair(model, **options):
    """A compiled model and its eager twin."""
    return qcompile.compile(copy.deepcopy(model), **options), model


def generate(model, ids=PROMPT, **settings):
    torch.manual_seed(1)
    return model.generate(input_ids=ids, **{"max_new_tokens": 6} | settings)


def assert_alike(fast, eager, way=generate, limit=LOGITS_ERROR):
    """Compares the scores of every step of `way(model, **settings)`, and returns both results.

    Eager chooses by the compiled model's scores, so that a near tie cannot part the two.
    """
    ours, theirs = [], []

    def record(_, scores):
        ours.append(scores.clone())
        return scores

    def follow(_, scores):
        theirs.append(scores.clone())
        return ours[len(theirs) - 1].clone()

    results = way(fast, logits_processor=[record]), way(eager, logits_processor=[follow])
    assert len(ours) == len(theirs) > 0
    for result, expected in zip(ours, theirs, strict=True):
        assert error(result - result.mean(), expected - expected.mean()) < limit
    return results


def assert_quantized(model):
    """Every linear layer has an int8 kernel, keys and values too, and so has attention."""
    linear = {site.name.rpartition(".")[2] for site in rewritten(model) if "w8a8" in site.kernel}
    assert {"q_proj", "k_proj", "v_proj", "o_proj", "down_proj", "lm_head"} <= linear
    assert len(rewritten(model, "attention")) == model.config.num_hidden_layers
    assert qcompile.explain(model).coverage == 1
