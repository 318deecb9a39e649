"""The native choice of tokens, beside transformers' own processors."""

import math

import pytest
import torch
import transformers as tf
from support import ISAS

from qcompile.kernels.cpu import native
from qcompile.serving.decoding.rules import rule_for
from qcompile.serving.decoding.search import Search

VOCABULARY = 1000
"""No multiple of the blocks in which scores are scanned."""


@pytest.fixture(params=ISAS, autouse=True)
def each_target(request, monkeypatch):
    monkeypatch.setattr(native, "fastest", lambda: native.targets()[request.param])


def search(prompt, processors=(), **settings):
    settings = tf.GenerationConfig(**settings)
    return Search(prompt, tf.LogitsProcessorList(processors), [], settings, None)


def choose(scores, processors=(), **settings):
    prompt = torch.zeros(len(scores), 1, dtype=torch.long)
    return torch.tensor(search(prompt, processors, **settings).extend(scores[:, None].clone(), 0))


PROCESSORS = {
    "temperature": tf.TemperatureLogitsWarper(0.7),
    **{f"top {k}": tf.TopKLogitsWarper(k) for k in (1, 5, 50, 5000)},
    **{f"top p {p}": tf.TopPLogitsWarper(p) for p in (0.0, 0.3, 0.9, 0.999)},
    **{f"min p {p}": tf.MinPLogitsWarper(p) for p in (0.0, 0.05, 1.0)},
    "penalty": tf.RepetitionPenaltyLogitsProcessor(1.3),
    "penalty after 3": tf.RepetitionPenaltyLogitsProcessor(0.8, 3),
    "penalty by row": tf.RepetitionPenaltyLogitsProcessor(1.3, torch.arange(6) * 3),
    **{f"{n}-grams": tf.NoRepeatNGramLogitsProcessor(n) for n in (1, 2, 3, 30)},
    "suppressed": tf.SuppressTokensLogitsProcessor([0, 999, 5000]),
    **{f"at {n}": tf.SuppressTokensAtBeginLogitsProcessor([7], n) for n in (19, 20, 21)},
    **{f"length {n}": tf.MinLengthLogitsProcessor(n, [2, 3]) for n in (20, 21)},
    **{f"{n} new": tf.MinNewTokensLengthLogitsProcessor(15, n, 2) for n in (5, 6)},
    **{f"end at {n}": tf.ForcedEOSTokenLogitsProcessor(n, [2, 3]) for n in (20, 21)},
    "first": tf.ForcedBOSTokenLogitsProcessor(4),
}


@pytest.mark.parametrize("length", [1, 20])
def test_each_rule_gives_the_scores_of_transformers_processor(length):
    """The rows go from flat to peaked. The last two have ties, and excluded tokens."""
    logits = torch.randn(6, VOCABULARY) * torch.tensor([0.1, 1, 3, 10, 2, 2])[:, None]
    logits[4], logits[5, 100:] = logits[4].round(), -math.inf
    prompt = torch.randint(4, (6, length))
    for name, processor in PROCESSORS.items():
        assert rule_for(processor) is not None, name
        ours = search(prompt, [processor], return_dict_in_generate=True, output_scores=True)
        chosen = ours.extend(logits[:, None].clone(), 0)
        expected = processor(prompt, logits.clone())
        if name.startswith("top p"):
            # Torch's sort leaves it open which of equal scores stay.
            assert torch.equal(ours.scores[0][4].sort().values, expected[4].sort().values), name
            expected[4] = ours.scores[0][4]
        assert torch.equal(ours.scores[0], expected), name
        assert chosen == expected.argmax(1).tolist(), name
        assert chosen == search(prompt, [processor]).extend(logits[:, None].clone(), 0), name


def test_a_processor_that_differs_in_any_way_runs_as_python(monkeypatch):
    extended = tf.TopKLogitsWarper(3)
    extended.new_setting = True
    subclass = type("Own", (tf.TopKLogitsWarper,), {})(3)
    unusual = tf.TopKLogitsWarper(3, filter_value=-9.0), tf.TopPLogitsWarper(0.5, -math.inf, 2)
    assert not any(map(rule_for, (extended, subclass, *unusual)))
    monkeypatch.setattr(tf.TopKLogitsWarper, "__call__", lambda self, ids, scores: -scores)
    assert choose(torch.arange(9.0)[None], [tf.TopKLogitsWarper(3)]) == 0


@pytest.mark.parametrize(
    "names", [[], ["temperature", "top p 0.9"], ["top 50", "min p 0.05"]], ids=str
)
def test_samples_follow_the_distribution_of_transformers(names):
    processors, logits = [PROCESSORS[name] for name in names], torch.randn(1, 300) * 2
    odds = tf.LogitsProcessorList(processors)(None, logits).softmax(1)[0].double()
    # Draws must be independent across rows and across positions.
    ours = search(torch.zeros(200, 0), processors, do_sample=True)
    for _ in range(200):
        ours.extend(logits.repeat(200, 1, 1), 0)
    counts, expected = ours.sequences.flatten().bincount(minlength=300), odds * 40000
    assert not counts[odds == 0].any()
    common = expected > 5
    chi_square, freedom = ((counts - expected) ** 2 / expected)[common].sum(), common.sum()
    assert abs(chi_square - freedom) < 4 * (2 * freedom) ** 0.5
    for tokens in (ours.sequences, ours.sequences.T):
        repeats = (tokens[1:] == tokens[:-1]).double().mean()
        assert abs(repeats - odds.square().sum()) < 0.01


def test_the_seed_of_torch_decides_the_draws():
    logits, draws = torch.randn(50, VOCABULARY), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(choose(logits, do_sample=True).tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_scores_that_are_no_distribution_have_torchs_best_and_cannot_be_sampled(value):
    logits = torch.full((1, VOCABULARY), -math.inf if value < 0 else 0.0)
    logits[0, [300, 700]] = value
    assert choose(logits) == logits.argmax()
    for names in ([], ["top 5", "top p 0.9", "min p 0.05"]):
        with pytest.raises(RuntimeError, match="cannot sample"):
            choose(logits, [PROCESSORS[name] for name in names], do_sample=True)


def test_scores_of_a_wrong_shape_are_a_clear_error():
    with pytest.raises(ValueError, match=r"shape \(2, vocabulary\), got \(9,\)"):
        choose(torch.zeros(2, 9), [lambda ids, scores: scores[0]])
