"""peft's adapters of one shape share their graphs."""

import copy
import pickle

import pytest
import torch
import transformers
from generation import PROMPT, WIDE, assert_alike, generate, llama
from support import FLOAT, as_written, error, programs, rewritten, tiny
from traces import no_trace

import qcompile

peft = pytest.importorskip("peft")


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | settings)


def assert_exact(model, **inputs):
    """For a model that is compiled without rounding."""
    result = model(PROMPT, **inputs).logits
    assert error(result, as_written(model, PROMPT, **inputs).logits) < 1e-5
    return result


def test_a_new_adapter_of_the_same_shape_traces_nothing():
    model = peft.get_peft_model(llama(num_hidden_layers=1), lora(task_type="CAUSAL_LM")).eval()
    generate(qcompile.compile(model), max_new_tokens=2)
    assert len(programs(model)) == 1
    with no_trace():
        for index, settings in enumerate([{}, {"lora_alpha": 3}, {"lora_dropout": 0.1}]):
            model.add_adapter(f"user_{index}", lora(task_type="CAUSAL_LM", **settings))
            model.set_adapter(f"user_{index}")
            assert_alike(model.eval(), qcompile.uncompile(copy.deepcopy(model)))
        model.delete_adapter("default")
        generate(model)


def test_adapters_that_are_loaded_and_deleted_trace_nothing(tmp_path):
    base = llama(num_hidden_layers=1)
    for name in "ab":
        peft.get_peft_model(copy.deepcopy(base), lora()).save_pretrained(tmp_path / name)
    model = qcompile.compile(peft.PeftModel.from_pretrained(base, tmp_path / "a"), **FLOAT)
    first = assert_exact(model)
    with no_trace():
        model.load_adapter(tmp_path / "b", "b")
        model.set_adapter("b", inference_mode=True)
        model.delete_adapter("default")
        assert error(assert_exact(model), first) > 0.01


def test_each_adapter_brings_its_own_embedding_and_head():
    def settings():
        return lora(task_type="SEQ_CLS", target_modules=["q_proj", "embed_tokens"])

    base = tiny(transformers.LlamaForSequenceClassification, **WIDE, num_hidden_layers=1)
    model = qcompile.compile(peft.get_peft_model(base, settings()).eval(), **FLOAT)
    first = assert_exact(model)
    with no_trace():
        model.add_adapter("second", settings())
        model.set_adapter("second")
        base.score.modules_to_save["second"].weight.neg_()
        assert error(assert_exact(model.eval()), first) > 0.5
        model.set_adapter("default")
        assert torch.equal(assert_exact(model), first)


def test_every_change_to_an_adapter_shows_at_once():
    model = peft.get_peft_model(llama(num_hidden_layers=1), lora(target_modules=["v_proj"]))
    model.add_adapter("dora", lora(target_modules=["v_proj"], use_dora=True))
    qcompile.compile(model.eval(), **FLOAT)
    layer = model.get_base_model().model.layers[0].self_attn.v_proj
    changes = [
        lambda: layer.set_scale("default", 3),
        lambda: layer.lora_B["default"].weight.neg_(),
        lambda: layer.lora_A.update({"default": torch.nn.Linear(128, 4, bias=False)}),
        lambda: model.set_adapter("dora"),
    ]
    for change in changes:
        before = assert_exact(model)
        change()
        assert error(assert_exact(model), before) > 1e-3


def test_a_merged_adapter_is_not_added_twice():
    model = peft.get_peft_model(llama(num_hidden_layers=1), lora()).eval()
    before = assert_exact(qcompile.compile(model, **FLOAT))
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        assert error(assert_exact(model), before) < 1e-4


def test_a_copy_runs_its_own_adapter_and_uncompile_leaves_nothing():
    model = llama(num_hidden_layers=1)
    model.add_adapter(lora())
    attributes = [set(vars(part)) for part in model.modules()]
    before = assert_exact(qcompile.compile(model, **FLOAT))
    twin = pickle.loads(pickle.dumps(model))
    twin.model.layers[0].self_attn.v_proj.lora_B["default"].weight.neg_()
    assert error(assert_exact(twin), before) > 1e-3
    assert [set(vars(part)) for part in qcompile.uncompile(model).modules()] == attributes


def test_any_mix_of_adapters_in_a_batch_traces_nothing():
    eager = peft.get_peft_model(llama(), lora(task_type="CAUSAL_LM", r=32), "a")
    eager.add_adapter("b", lora(task_type="CAUSAL_LM"))
    fast = qcompile.compile(copy.deepcopy(eager.eval()))

    def way(*names):
        ids = PROMPT.repeat(len(names), 1)
        return lambda m, **more: generate(m, ids, adapter_names=[*names], max_new_tokens=3, **more)

    way("a", "b")(fast)
    with no_trace():
        for names in (("b", "a"), ("a", "__base__", "b"), ("b", "b", "a", "a")):
            assert_alike(fast, eager, way(*names))
    quantized = [site.name for site in rewritten(fast)]
    assert len(quantized) == 15
    assert not any("lora_" in name for name in quantized)
