"""Constants follow the weights, however those change."""

import copy
import ctypes
import gc
import weakref

import pytest
import torch
from support import INT8_ERROR, as_written, compiled, error, mlp, rewritten, tiny
from torch import nn
from transformers import BertModel, LlamaForCausalLM

import qcompile
from qcompile.weights.store import Folded
from qcompile.weights.watch import Watch

INTERFACES = {"torch.compile": compiled, "qcompile.compile": qcompile.compile}


@pytest.fixture(params=INTERFACES)
def speed_up(request):
    return INTERFACES[request.param]


@pytest.fixture
def packed(monkeypatch):
    """The shape of each weight that gets packed."""
    shapes, prepare = [], Folded._prepare

    def recording(self, weight):
        shapes.append(tuple(weight.shape))
        return prepare(self, weight)

    monkeypatch.setattr(Folded, "_prepare", recording)
    return shapes


def step(model, **settings):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, **settings).step()


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(mlp().state_dict()),
    "assign": lambda m: m.load_state_dict(mlp().state_dict(), assign=True),
    "new parameter": lambda m: setattr(m[0], "weight", nn.Parameter(torch.randn(128, 64))),
    "plain step": lambda m: step(m, foreach=False),
    "foreach step": lambda m: step(m, foreach=True),
    "fused step": lambda m: step(m, fused=True),
    "data.copy_": lambda m: m[0].weight.data.copy_(torch.randn(128, 64)),
    "data.add_": lambda m: m[2].weight.data.add_(0.1),
    "one row": lambda m: m[2].weight.data.__setitem__(5, torch.randn(128)),
    "new data": lambda m: setattr(m[0].weight, "data", torch.randn(128, 64)),
    "bias": lambda m: m[2].bias.data.add_(1),
    "there and back": lambda m: m.bfloat16().float()[0].weight.data.neg_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_call(change, speed_up):
    model, x = mlp(), torch.randn(5, 64)
    fast = speed_up(model)
    for _ in range(2):
        before = fast(x)
        CHANGES[change](model)
        expected = as_written(model, x)
        assert error(fast(x), expected) < INT8_ERROR < error(before, expected)
    assert qcompile.explain(model).graphs == 1


def test_a_converted_model_runs_in_its_new_dtype(speed_up):
    model, x = mlp(), torch.randn(5, 64)
    fast = speed_up(model)
    expected = fast(x)
    model.to(torch.bfloat16)
    assert error(fast(x.bfloat16()), expected) < INT8_ERROR


def test_two_instances_get_their_own_answers(speed_up):
    models, x = [mlp(), mlp()], torch.randn(5, 64)
    fast = [speed_up(model) for model in models]
    for i in (0, 1, 0):
        assert 0 < error(fast[i](x), as_written(models[i], x)) < INT8_ERROR


def test_only_what_changed_is_packed_again(packed):
    model = qcompile.compile(mlp())
    model(torch.randn(5, 64))
    model(torch.randn(64))
    assert packed == [(128, 64), (64, 128)]
    model[0].weight.data_ptr()
    model[2].weight.data[3] = 1
    model(torch.randn(5, 64))
    assert packed[2:] == [(64, 128)]


def test_one_row_of_a_mapped_weight_is_seen(tmp_path):
    tiny(BertModel).save_pretrained(tmp_path)
    model, ids = qcompile.compile(BertModel.from_pretrained(tmp_path)), torch.arange(9)[None]
    before = model(ids)[0]
    model.encoder.layer[1].output.dense.weight.data[7] = 1
    expected = as_written(model, ids)[0]
    assert error(model(ids)[0], expected) < INT8_ERROR < error(before, expected)


def test_shared_memory_keeps_its_aliases():
    model, x = qcompile.compile(mlp().share_memory()), torch.randn(5, 64)
    model(x)
    model[2].weight.data[3] = 1
    assert error(model(x), as_written(model, x)) < INT8_ERROR
    assert model[2].weight.is_shared()


def test_refresh_sees_a_write_through_a_raw_pointer(packed):
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    pointer = model[0].weight.data_ptr()
    model(x)
    ctypes.memset(pointer, 0, model[0].weight.nbytes // 2)
    qcompile.refresh(model)
    assert len(packed) == 3
    assert error(model(x), as_written(model, x)) < INT8_ERROR
    assert len(packed) == 3


def test_storage_can_be_freed_and_filled_again():
    model, x = qcompile.compile(mlp()), torch.randn(5, 64)
    model(x)
    storage = model[0].weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    model[0].weight.data.normal_()
    assert error(model(x), as_written(model, x)) < INT8_ERROR


def constants_of(weight):
    return [weakref.ref(folded.constant) for folded in Watch.find(weight).constants.values()]


def test_200_updates_take_one_graph_and_one_constant(speed_up):
    model, x, constants = mlp(), torch.randn(5, 64), []
    fast = speed_up(model)
    for _ in range(200):
        model[0].weight.data.add_(0.001)
        fast(x)
        constants += constants_of(model[0].weight)
    assert sum(constant() is not None for constant in constants) == 1
    assert qcompile.explain(model).graphs == 1


def test_deleting_the_model_frees_its_constants(speed_up):
    model = mlp()
    speed_up(model)(torch.randn(5, 64))
    (constant,) = constants_of(model[0].weight)
    del model
    gc.collect()
    assert constant() is None


def test_a_model_built_under_inference_mode_works(speed_up):
    with torch.inference_mode():
        model, x = mlp(), torch.randn(5, 64)
        fast = speed_up(model)
        fast(x)
        model[0].weight.neg_()
        assert 0 < error(fast(x), as_written(model, x)) < INT8_ERROR


def test_tied_weights_stay_tied_and_are_packed_once(packed):
    model = qcompile.compile(tiny(LlamaForCausalLM, tie_word_embeddings=True))
    model(torch.arange(9)[None])
    model(torch.arange(9)[:, None])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert packed.count((256, 64)) == 1


def test_the_model_itself_is_unchanged(speed_up):
    model, x = mlp(), torch.randn(5, 64)
    original = copy.deepcopy(model)
    speed_up(model)(x)
    assert len(rewritten(model)) == 2
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert torch.equal(as_written(model, x), original(x))


def test_adapters_can_be_merged_unmerged_and_swapped():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)
    model, x = peft.get_peft_model(mlp(), settings), torch.randn(5, 64)
    model.add_adapter("other", copy.deepcopy(settings))
    qcompile.compile(model.eval())
    for change in (model.merge_adapter, model.unmerge_adapter, lambda: model.set_adapter("other")):
        model(x)
        change()
        assert 0 < error(model(x), as_written(model, x)) < INT8_ERROR
    assert not any("lora" in site.name for site in rewritten(model))


def test_freezing_changes_neither_coverage_nor_answers():
    model, x = mlp(), torch.randn(5, 64)
    expected = compiled(model)(x)
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        fast = compiled(model)
        assert torch.equal(fast(x), expected)
        assert qcompile.explain(model).coverage == 1
        other = mlp()
        assert error(compiled(other)(x), other(x)) < INT8_ERROR
        model[0].weight.data.neg_()
        assert error(fast(x), model(x)) < INT8_ERROR
