import copy

import pytest
import torch
import transformers
from support import compiled, error, mlp, tiny

import qcompile


def correlated(count, mixing):
    return torch.randn(count, 64) @ mixing


@pytest.fixture
def mixing():
    return torch.randn(64, 64) * torch.logspace(0, -2, 64)[:, None]


def test_calibration_beats_rounding_on_other_inputs_and_keeps_the_weights(mixing):
    model, x = mlp(), correlated(256, mixing)
    original = copy.deepcopy(model)
    rounded = error(compiled(original, weight_dtype="int4")(x), original(x))
    qcompile.calibrate(model, [correlated(512, mixing) for _ in range(4)])
    assert error(model(x), original(x)) < 0.7 * rounded
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert all(map(torch.equal, model.parameters(), original.parameters()))


def test_changed_weights_end_the_calibration_and_say_so(mixing):
    model, x = mlp(), correlated(256, mixing)
    qcompile.calibrate(model, [x])(x)
    for weight in model.parameters():
        weight.data.mul_(2)
    with pytest.warns(UserWarning, match="calibration no longer applies"):
        result = model(x)
    assert "calibration no longer applies" in str(qcompile.explain(model))
    assert torch.equal(result, qcompile.compile(qcompile.uncompile(model), weight_dtype="int4")(x))


@pytest.mark.parametrize("model_class", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_calibrated_model_saves_its_calibrated_values(tmp_path, model_class):
    model = tiny(getattr(transformers, model_class), tie_word_embeddings=False)
    ids = torch.randint(256, (8, 32))
    expected = model(ids).logits
    rounded = error(qcompile.compile(model, weight_dtype="int4")(ids).logits, expected)
    result = qcompile.calibrate(model, [{"input_ids": ids}])(ids).logits
    assert error(result, expected) < 0.9 * rounded
    qcompile.save(model, tmp_path)
    assert error(qcompile.load(tmp_path)(ids).logits, result) < 1e-5


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "at least one batch"),
        ([torch.full((4, 64), torch.nan)], {}, "not finite"),
        ([torch.ones(4, 64)], {"weight_dtype": "int8"}, "only weight_dtype"),
    ],
)
def test_bad_input_is_refused(batches, options, message):
    with pytest.raises(ValueError, match=message):
        qcompile.calibrate(mlp(), batches, **options)
