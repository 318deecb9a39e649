"""transformers and peft meet a model that holds packed weights."""

import copy
import functools
import pickle
from unittest import mock

import peft
import pytest
import torch
import transformers
from support import as_written, error, run_python, tiny

import qcompile
from qcompile.weights.layers import QuantizedLinear

IDS = torch.arange(3, 15)[None]


def logits(model):
    return as_written(model, IDS).logits


def llama(**settings):
    """Its keys and values are too narrow to be quantized."""
    return tiny(transformers.LlamaForCausalLM, num_key_value_heads=1, **settings)


def load(model, folder):
    model.save_pretrained(folder / "float")
    return qcompile.load(folder / "float")


@pytest.fixture
def loaded(tmp_path):
    return load(llama(), tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("derive", [lambda model: model, copy.deepcopy, qcompile.uncompile])
def test_save_pretrained_writes_what_load_reads(tmp_path, loaded, derive):
    derive(loaded).save_pretrained(tmp_path / "saved", state_dict=loaded.state_dict())
    assert torch.equal(logits(qcompile.load(tmp_path / "saved")), logits(loaded))


def test_save_pretrained_never_replaces_a_float_checkpoint_even_in_another_process(
    tmp_path, loaded
):
    before = contents(tmp_path / "float")
    (tmp_path / "pickled").write_bytes(pickle.dumps(loaded))
    code = """
        import pathlib, pickle, sys
        folder = pathlib.Path(sys.argv[1])
        try:
            pickle.loads((folder / "pickled").read_bytes()).save_pretrained(folder / "float")
        except FileExistsError as error:
            print(error)
    """
    assert "qcompile.save never replaces" in run_python(code, tmp_path)
    assert contents(tmp_path / "float") == before


def test_a_model_that_was_given_a_packed_layer_saves_it(tmp_path, loaded):
    parent = llama()
    parent.model.layers[1] = loaded.model.layers[1]
    parent.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(qcompile.load(tmp_path / "saved")), logits(parent))


def test_a_model_built_around_a_loaded_one_keeps_it_and_saves(tmp_path):
    decoder = load(
        tiny(
            transformers.BertLMHeadModel, vocab_size=250, is_decoder=True, add_cross_attention=True
        ),
        tmp_path,
    )
    expected = logits(decoder)
    parent = transformers.EncoderDecoderModel(None, tiny(transformers.BertModel), decoder).eval()
    assert torch.equal(logits(decoder), expected)
    parent.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(qcompile.load(tmp_path / "saved").decoder), expected)


def test_a_part_with_only_the_packed_embedding_saves(tmp_path):
    body = load(llama(tie_word_embeddings=True), tmp_path).model
    body.save_pretrained(tmp_path / "saved")
    assert (
        error(as_written(qcompile.load(tmp_path / "saved"), IDS)[0], as_written(body, IDS)[0])
        < 0.01
    )


def test_tying_again_keeps_a_packed_embedding_of_the_models_own_class(tmp_path):
    loaded = load(tiny(transformers.Gemma2ForCausalLM, head_dim=16), tmp_path)
    expected = logits(loaded)
    loaded.tie_weights()
    assert error(logits(loaded), expected) < 0.02


@pytest.mark.parametrize("given", [{"variant": "a"}, {"state_dict": {}}])
def test_save_pretrained_refuses_what_it_cannot_honour(tmp_path, loaded, given):
    with pytest.raises(ValueError, match=r"qcompile\.save, so its save_pretrained cannot take"):
        loaded.save_pretrained(tmp_path / "saved", **given)
    assert not (tmp_path / "saved").exists()


def test_push_to_hub_uploads_what_load_reads(loaded, monkeypatch):
    uploaded = []
    for name in ("hf_api", "create_and_tag_model_card"):
        monkeypatch.setattr(transformers.utils.hub, name, mock.MagicMock())
    loaded._upload_modified_files = lambda path, *_, **__: uploaded.append(qcompile.load(path))
    loaded.push_to_hub("someone/model")
    assert torch.equal(logits(*uploaded), logits(loaded))


def test_a_trainer_writes_what_load_reads(tmp_path, loaded):
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[])
    transformers.Trainer(loaded, arguments).save_model()
    assert torch.equal(logits(qcompile.load(tmp_path / "run")), logits(loaded))


def lora(**settings):
    torch.manual_seed(1)
    return peft.LoraConfig(**{"init_lora_weights": False} | settings)


def test_save_pretrained_still_writes_added_adapters_alone(tmp_path, loaded):
    loaded.add_adapter(lora())
    loaded.save_pretrained(tmp_path / "saved")
    assert [path.name for path in (tmp_path / "saved").glob("*.safetensors")] == [
        "adapter_model.safetensors"
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"use_dora": True, "target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head", "mlp"]},
    ],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_adapters_that_read_the_weight_get_its_values(tmp_path, settings):
    loaded = load(model := llama(tie_word_embeddings=True), tmp_path)
    results = [logits(peft.get_peft_model(m, lora(**settings)).eval()) for m in (loaded, model)]
    assert 0 < error(*results) < 0.05


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig,
        functools.partial(peft.LoraConfig, use_dora=True),
        functools.partial(peft.IA3Config, feedforward_modules=[]),
    ],
)
def test_merged_adapters_stay_packed_and_unmerge_to_the_same_bits(tmp_path, loaded, config):
    plain = logits(loaded)
    model = peft.get_peft_model(loaded, config(target_modules=["q_proj", "o_proj"])).eval()
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn(weight.shape)) if weight.requires_grad else None
    expected = logits(model)
    model.merge_adapter()
    assert error(logits(model), expected) < 0.02 < error(plain, expected) / 3
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)
    merged = copy.deepcopy(model).merge_and_unload()
    assert isinstance(merged.model.layers[0].self_attn.o_proj, QuantizedLinear)
    merged.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(qcompile.load(tmp_path / "saved")), logits(merged))


def test_merging_keeps_an_update_that_is_smaller_than_a_rounding_step(loaded):
    before = loaded.model.layers[0].self_attn.o_proj.dequantize()
    model = peft.get_peft_model(loaded, lora(target_modules=["o_proj"], lora_alpha=0.005))
    update = loaded.model.layers[0].self_attn.o_proj.get_delta_weight("default")
    assert update.std() < before.abs().max() / 127 / 10
    change = model.merge_and_unload().model.layers[0].self_attn.o_proj.dequantize() - before
    assert 0.7 < (change * update).sum() / update.square().sum() < 1.3


def test_adapters_of_float_layers_merge(loaded):
    model = peft.get_peft_model(loaded, lora(target_modules=["v_proj"])).eval()
    expected = logits(model)
    assert error(logits(model.merge_and_unload()), expected) < 0.01


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        ("LlamaForCausalLM", {}),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("Gemma2ForCausalLM", {"head_dim": 16}),
        ("BertForMaskedLM", {}),
    ],
)
def test_resizing_keeps_the_old_tokens_and_the_other_layers_packed(tmp_path, model_class, settings):
    loaded = load(tiny(getattr(transformers, model_class), vocab_size=250, **settings), tmp_path)
    expected = logits(loaded)
    loaded.resize_token_embeddings(260, mean_resizing=False)
    assert error(logits(loaded)[..., :250], expected) < 0.02
    assert any(isinstance(module, QuantizedLinear) for module in loaded.modules())
    loaded.save_pretrained(tmp_path / "saved")
    assert error(logits(qcompile.load(tmp_path / "saved")), logits(loaded)) < 0.03
    assert as_written(loaded, torch.tensor([[259]])).logits.shape == (1, 1, 260)
