"""Pins what checkpoints take from inside transformers, and takes each name away in turn."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import tiny
from transformers.conversion_mapping import get_model_conversion_mapping

import qcompile
from qcompile.checkpoints import transformers_internals as internals


def test_names_lead_from_a_model_to_its_files_and_back():
    model = tiny(transformers.MixtralForCausalLM, num_local_experts=2)
    transforms = get_model_conversion_mapping(model)
    conversions = internals.Conversions(model, transforms, has_final_names=False)
    stack = "model.layers.0.mlp.experts.down_proj"
    keys = list(internals.as_published(model, {stack: model.get_parameter(stack)}))
    assert keys == [f"model.layers.0.block_sparse_moe.experts.{i}.w2.weight" for i in (0, 1)]
    assert [*map(conversions.target, [keys[1], "norm.weight"])] == [stack, "model.norm.weight"]
    joined = conversions.convert(dict(zip(keys, model.get_parameter(stack), strict=True)))
    assert torch.equal(joined[stack], model.get_parameter(stack))


def test_the_marks_on_a_model_mean_what_we_take_them_to():
    model = tiny(transformers.LlamaForCausalLM)
    model.lm_head = head = torch.nn.Linear(64, 256)
    before = head.weight.clone()
    internals.mark_initialized(head)
    model.init_weights()
    assert torch.equal(head.weight, before)
    assert not internals.saves_only_adapters(model)
    model.add_adapter(peft.LoraConfig())
    assert internals.saves_only_adapters(model)


@pytest.mark.parametrize(
    "name",
    [*internals.FOR_LOADING, *internals.FOR_EXPORTING, *internals.FOR_SHARDING],
    ids=lambda name: name.path,
)
def test_without_a_name_its_feature_fails_and_says_so(tmp_path, monkeypatch, name):
    model = tiny(transformers.LlamaForCausalLM)
    find = type(name).find
    assert find(name) is not None
    monkeypatch.setattr(type(name), "find", lambda other: None if other == name else find(other))
    qcompile.save(qcompile.compile(model), tmp_path / "own")

    def load_and_export():
        qcompile.save(qcompile.load(tmp_path / "own"), tmp_path / "own", max_shard_size="1GB")
        qcompile.save(model, tmp_path / "other", "compressed-tensors")

    with pytest.raises(ImportError, match=f"cannot run: transformers .* {name.path}"):
        load_and_export()


def test_no_module_of_checkpoints_imports_from_inside_transformers():
    for path in Path(qcompile.__file__).parent.glob("checkpoints/**/*.py"):
        assert not re.search(r"(from|import) transformers\.", path.read_text()), path
