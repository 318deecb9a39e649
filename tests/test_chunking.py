"""A long prompt runs in chunks only where that changes nothing."""

import functools

import peft
import pytest
import torch
import transformers
from generation import PROMPT, WIDE, assert_alike, generate, llama, pair, untraced
from support import tiny
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import qcompile
from qcompile.frontend.generating import GeneratingForward


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each step."""
    sizes, run = [], GeneratingForward._run_step
    monkeypatch.setattr(
        GeneratingForward, "_run_step", lambda *args: sizes.append(args[1].new) or run(*args)
    )
    return sizes


def rotary(**parameters):
    return llama(max_position_embeddings=12, rope_parameters={"rope_theta": 1e4, **parameters})


def with_lora():
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(llama(), settings).eval()


CAUSAL = {
    "llama": llama,
    "bfloat16": lambda: llama().bfloat16(),
    "yarn": lambda: rotary(rope_type="yarn", factor=4.0),
    "window": lambda: tiny(transformers.MistralForCausalLM, sliding_window=4, **WIDE),
    "lora": with_lora,
}


@pytest.mark.parametrize("name", CAUSAL)
@untraced
def test_a_causal_model_takes_a_prompt_in_chunks(name, steps):
    ids = torch.cat([PROMPT, PROMPT * (PROMPT > 13)])
    way = functools.partial(generate, ids=ids, attention_mask=(ids > 0).long())
    limit = 0.05 if name == "bfloat16" else 1e-4
    assert_alike(*pair(CAUSAL[name](), max_num_batched_tokens=16), way, limit)
    assert steps[:4] == [8, 8, 4, 1]


def centered(x):
    return x - x.mean(1, keepdim=True)


class Centering(nn.Module):
    def forward(self, x):
        return centered(x)


def changed(change):
    def make():
        change(model := llama())
        return model.eval()

    return make


def make_two_way(model):
    for layer in model.model.layers:
        layer.self_attn.is_causal = False


FACTORS = {"short_factor": [1.0] * 16, "long_factor": [9.0] * 16}
NOT_CAUSAL = {
    "dynamic rotary": (lambda: rotary(rope_type="dynamic", factor=4.0), "rotary scaling"),
    "long rotary": (
        lambda: rotary(rope_type="longrope", original_max_position_embeddings=12, **FACTORS),
        "rotary scaling",
    ),
    "a two-way config": (lambda: llama(is_causal=False), "what follows"),
    "two-way layers": (changed(make_two_way), "what follows"),
    "a layer of torch that mixes tokens": (
        changed(lambda m: setattr(m.model.layers[0], "input_layernorm", nn.Softmax(1))),
        "what follows",
    ),
    "a hook": (
        changed(lambda m: m.model.norm.register_forward_hook(lambda _, __, x: centered(x))),
        "a hook",
    ),
    "a custom layer": (changed(lambda m: setattr(m.model, "norm", Centering())), "Centering has"),
    "an instance's forward": (
        changed(lambda m: setattr(m.model.norm, "forward", centered)),
        "LlamaRMSNorm has custom code",
    ),
}


@pytest.mark.parametrize("name", NOT_CAUSAL)
@untraced
def test_any_other_model_takes_it_whole_and_the_report_says_why(name, steps):
    make, reason = NOT_CAUSAL[name]
    fast, eager = pair(make(), max_num_batched_tokens=8)
    assert_alike(fast, eager, functools.partial(generate, max_new_tokens=1), 1e-4)
    assert steps == [20]
    assert reason in str(qcompile.explain(fast))


@untraced
def test_a_change_to_the_model_is_noticed(steps, monkeypatch):
    model = qcompile.compile(llama(), max_num_batched_tokens=10)
    generate(model, max_new_tokens=1)
    with monkeypatch.context() as patch:
        patch.setattr(LlamaMLP, "forward", functools.wraps(LlamaMLP.forward)(lambda _, x: x))
        generate(model, max_new_tokens=1)
    make_two_way(model)
    generate(model, max_new_tokens=1)
    assert steps == [10, 10, 20, 20]


@pytest.mark.parametrize(
    "settings",
    [
        {"token_type_ids": (PROMPT < 15).long()},
        {"logits_to_keep": 0},
        {"output_hidden_states": True},
    ],
)
@untraced
def test_a_call_that_gives_or_wants_more_runs_whole(settings, steps):
    model = qcompile.compile(llama(), max_num_batched_tokens=8)
    model(PROMPT, cache=qcompile.KVCache(model.config), **{"logits_to_keep": 1} | settings)
    assert steps == [20]


@untraced
def test_a_hook_on_the_model_itself_sees_the_whole_prompt(steps):
    model, seen = qcompile.compile(llama(), max_num_batched_tokens=10), []
    model.register_forward_pre_hook(
        lambda *call: seen.append(call[2]["input_ids"]), with_kwargs=True
    )
    generate(model, max_new_tokens=1)
    assert steps == [10, 10]
    assert torch.equal(torch.cat(seen), PROMPT)
