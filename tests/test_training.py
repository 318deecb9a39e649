"""`quantize_training`, LoRA, `Trainer`, and updates between calls."""

import copy
import threading

import peft
import pytest
import torch
import transformers
from support import Apply, as_written, compiled, error, mlp, rewritten, tiny
from test_gradients import FORWARDS, gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import qcompile
from qcompile.formats import rounding
from qcompile.formats.table import choose_format

IDS = torch.arange(3, 35).view(2, 16)
each_interface = pytest.mark.parametrize("speed_up", [compiled, qcompile.compile])


@each_interface
@pytest.mark.parametrize("weight_dtype", ["int8", "int4", "fp8"])
def test_forward_is_the_served_one_and_gradients_pass_straight_through(weight_dtype, speed_up):
    layer, x = nn.Linear(64, 96), torch.randn(3, 5, 64)
    model = Apply(lambda m, x: m.layer(x), layer=layer).train()
    fast = speed_up(model, weight_dtype=weight_dtype, quantize_training=True)
    served = fast(x)
    to_input, to_weight, to_bias = gradients(fast, x)
    weight = rounding.quantize(layer.weight, choose_format(weight_dtype, None, 64))
    torch.testing.assert_close(to_input, 2 * served @ rounding.dequantize(weight))
    torch.testing.assert_close(to_weight, 2 * served.flatten(0, 1).T @ x.flatten(0, 1))
    torch.testing.assert_close(to_bias, 2 * served.sum((0, 1)))
    assert error(served, as_written(fast, x)) > 1e-3


@each_interface
@pytest.mark.parametrize("forward", ["checkpoint", "reentrant checkpoint", "outer"])
def test_checkpointing_with_dropout_changes_no_gradient(forward, speed_up):
    body = nn.Sequential(nn.Linear(64, 128), nn.Dropout(0.5), nn.LayerNorm(128), nn.Linear(128, 64))
    x = torch.randn(5, 64)

    def build(name):
        model = Apply(FORWARDS[name], body=copy.deepcopy(body)).train()
        return speed_up(model, weight_dtype="int4", quantize_training=True)

    if forward == "outer":
        fast = Apply(lambda m, x: checkpoint(m.inner, x, use_reentrant=True))
        fast.inner = build("plain")
    else:
        fast = build(forward)
    expected = gradients(build("plain"), x)
    torch.testing.assert_close(gradients(fast, x), expected, rtol=0, atol=0)
    assert error(expected[0], gradients(body, x)[0]) > 0.01


def test_autocast_keeps_eagers_dtypes():
    model, x = mlp().train(), torch.randn(5, 64)
    fast = compiled(copy.deepcopy(model), quantize_training=True)
    with torch.autocast("cpu"):
        found, expected = gradients(fast, x), gradients(model, x)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype is theirs.dtype
        assert 0 < error(ours, theirs) < 0.05


@pytest.mark.parametrize("model_class", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_checkpointed_language_model_learns(model_class):
    model = tiny(getattr(transformers, model_class)).train()
    model.gradient_checkpointing_enable()
    qcompile.compile(model, quantize_training=True)
    losses = train(model, 6)
    assert losses[-1] < losses[0] - 0.5
    assert qcompile.explain(model).coverage == 1


def test_multihead_attention_with_dropout_trains_quantized():
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    gradients(compiled(model, quantize_training=True), torch.randn(2, 5, 64))
    assert qcompile.explain(model).coverage == 1


def train(model, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3, fused=True), []
    for _ in range(steps):
        with torch.enable_grad():
            loss = model(IDS, labels=IDS, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(loss))
    return losses


@pytest.mark.parametrize("loaded", [False, True])
def test_lora_trains_on_a_quantized_base(tmp_path, loaded):
    base = tiny(transformers.LlamaForCausalLM)
    if loaded:
        base.save_pretrained(tmp_path)
        base = qcompile.load(tmp_path, weight_dtype="int4")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()
    if not loaded:
        qcompile.compile(model, weight_dtype="int4", quantize_training=True)
    losses = train(model, 8)
    assert losses[-1] < losses[0] - 0.1
    assert model.eval()(IDS, labels=IDS).loss < losses[-1]
    assert len(rewritten(model)) == 15


def test_trainer_trains_as_in_eager_and_evaluates_quantized(tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (8, 16))]
    eager = tiny(transformers.GPT2LMHeadModel)
    fast, losses = qcompile.compile(copy.deepcopy(eager)), []
    for model in (eager, fast):
        settings = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=1, use_cpu=True, report_to=[]
        )
        trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)
        trainer.evaluate()
        with torch.enable_grad():
            trainer.train()
        losses.append(trainer.evaluate()["eval_loss"])
    assert 0 < abs(losses[0] - losses[1]) < 0.01
    trainer.save_model(tmp_path)
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_calls_in_flight_see_a_whole_constant():
    model = qcompile.compile(Apply(lambda m, x: m.layer(x), layer=nn.Linear(512, 512, bias=False)))
    x, weights = torch.randn(64, 512), [torch.randn(512, 512) for _ in range(2)]
    answers = []
    for weight in weights:
        model.layer.weight.data = weight.clone()
        answers.append(model(x))
    done, right = threading.Event(), []

    @torch.no_grad()
    def call():
        while not done.is_set():
            y = model(x)
            right.append(any(torch.equal(y, answer) for answer in answers))

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    for step in range(60):
        model.layer.weight.data = weights[step % 2].clone()
        assert torch.equal(model(x), answers[step % 2])
    done.set()
    for thread in threads:
        thread.join()
    assert right
    assert all(right)
