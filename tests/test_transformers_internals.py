"""Pins the private names of the newest transformers, and takes each away in turn."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import transformers
from generation import PROMPT, assert_alike, assert_quantized, generate, llama, pair, untraced
from support import run_python, tiny

import qcompile
from qcompile.serving import transformers_internals as internals

NAMES = {name.path: name for name in vars(internals).values() if isinstance(name, internals.Name)}
FOR_GENERATION = {*internals.FOR_PAGING, *internals.FOR_BATCHING, *internals.FOR_MIN_LENGTH}


@pytest.mark.parametrize("path", NAMES)
def test_transformers_has_the_name(path):
    assert NAMES[path].find() is not None


def test_the_other_private_facts_hold():
    """test_batching.py pins what `scheduler_internals` uses."""
    model = llama()
    assert internals.CACHE in inspect.signature(model.forward).parameters
    assert internals.uses_sdpa(model.config)
    assert not internals.masks_its_windows(model)
    assert internals.masks_its_windows(tiny(transformers.MistralForCausalLM, num_key_value_heads=2))
    state = {"keys", "values", "is_initialized"}
    assert set(vars(internals.FullLayer())) == state
    window = {"sliding_window", "_sliding_window_tensor", "cumulative_length", "record_past"}
    assert set(vars(internals.SlidingLayer(sliding_window=4))) == state | window


def test_whisper_adds_only_positions_that_count_up():
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    given = {"decoder_attention_mask": (PROMPT > 5).long(), "use_cache": True}
    inputs = model.prepare_inputs_for_generation(PROMPT[:, -3:], **given)
    assert inputs.pop("decoder_position_ids").tolist() == [[14, 15, 16]]
    assert set(inputs) == {"decoder_input_ids", *given}


def test_an_option_that_a_new_loop_reads_is_seen(monkeypatch):
    def newer(self, input_ids, logits_processor, stopping_criteria, generation_config, streamer):
        return generation_config.do_sample, generation_config.new_option

    monkeypatch.setattr(transformers.GenerationMixin, "_sample", newer)
    settings = transformers.GenerationConfig(new_option=True, unread_option=True)
    assert internals.options_of_loop(settings) == {"new_option"}


def test_no_other_module_of_generation_imports_from_inside_transformers():
    package = Path(qcompile.__file__).parent
    for path in (*package.glob("serving/*.py"), *package.glob("frontend/*.py")):
        inner = re.findall(r"(?:from|import) transformers\.(\w+)", path.read_text())
        assert set(inner) <= {"modeling_outputs"}, path


def take_away(name, monkeypatch):
    """Deletes it from where qcompile looks for it."""
    owner = importlib.import_module(f"transformers.{name.module}")
    *owners, last = name.path.split(".")
    for part in owners:
        owner = getattr(owner, part)
    original = getattr(owner, last)
    monkeypatch.delattr(owner, last)
    if owners:
        # transformers must still find a method, as it would under a new name.
        monkeypatch.setattr(transformers.LlamaForCausalLM, last, original, raising=False)


@pytest.mark.parametrize("name", sorted(FOR_GENERATION), ids=lambda name: name.path)
@untraced
def test_generation_goes_on_without_the_name_and_the_report_says_so(name, monkeypatch):
    take_away(name, monkeypatch)
    fast, eager = pair(llama(), kv_cache_dtype="fp8" if name in internals.FOR_PAGING else "auto")
    ours, _ = assert_alike(
        fast, eager, lambda m, **kw: generate(m, return_dict_in_generate=True, **kw), 1e-4
    )
    assert isinstance(ours.cache, qcompile.KVCache) == (name not in internals.FOR_PAGING)
    assert f"lacks or changed {name.path}" in str(qcompile.explain(fast))


def test_with_other_parameters_it_generates_quantized_on_transformers_cache(monkeypatch):
    mixin = transformers.GenerationMixin
    prepare = mixin._prepare_cache_for_generation
    monkeypatch.setattr(mixin, "_prepare_cache_for_generation", lambda *args: prepare(*args))
    fast, eager = pair(llama(num_hidden_layers=1))
    assert_alike(fast, eager)
    assert_quantized(fast)
    assert "generate() runs on transformers' own cache" in str(qcompile.explain(fast))


def test_names_may_be_missing_when_qcompile_is_imported():
    code = """
        import transformers.cache_utils as layers, transformers.generation.utils, torch
        from transformers import LlamaForCausalLM
        del layers.DynamicLayer, layers.DynamicSlidingWindowLayer
        from generation import generate, llama, qcompile
        torch.compiler.set_stance("force_eager")
        print(generate(qcompile.compile(llama())).shape[1])
    """
    assert int(run_python(code)) == PROMPT.shape[1] + 6
