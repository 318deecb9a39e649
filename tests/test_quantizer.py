"""`from_pretrained` with `qcompile.QuantizationConfig`, and `qcompile.load` with its keywords."""

import importlib
import json
import shutil
import sys

import huggingface_hub
import peft
import pytest
import sentence_transformers
import torch
import transformers
from support import as_written, error, run_python, tiny
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import qcompile
from qcompile.frontend.in_place import config_of
from qcompile.integrations.imports import import_after
from qcompile.weights.layers import QuantizedEmbedding, QuantizedLinear

IDS = torch.arange(3, 15)[None]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]


def llama(**settings):
    return tiny(transformers.LlamaForCausalLM, tie_word_embeddings=True, **settings)


def result(model):
    return as_written(model, IDS)[0]


def quantized(**options):
    return {"quantization_config": qcompile.QuantizationConfig(**options)}


def float_matrices(model):
    return [name for name, x in model.named_parameters() if x.dim() > 1 and x.is_floating_point()]


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.fixture
def encoder(tmp_path):
    """A folder of sentence-transformers, with a pooling that is not the default."""
    tiny(transformers.BertModel).save_pretrained(tmp_path / "bert")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path / "bert")
    model = sentence_transformers.SentenceTransformer(str(tmp_path / "bert"))
    model[1] = type(model[1])(64, "max")
    model.save(str(tmp_path / "encoder"), create_model_card=False)
    return tmp_path / "encoder"


def test_from_pretrained_gives_a_compiled_model_with_no_float_matrix(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **quantized(weight_dtype="int4")
    )
    assert not any(report.values())
    assert not float_matrices(model)
    assert error(model(IDS).logits, result(qcompile.load(folder, weight_dtype="int4"))) < 0.01
    assert qcompile.explain(model).coverage == 1


def test_shards_read_back_to_the_same_bits_and_a_later_save_removes_them(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, **quantized(weight_dtype="int4"))
    for size, is_sharded in (("30KB", True), ("1GB", False)):
        model.save_pretrained(tmp_path / "saved", max_shard_size=size)
        assert (len(list(tmp_path.glob("saved/qcompile*"))) > 1) == is_sharded
        for load in (AutoModelForCausalLM.from_pretrained, qcompile.load):
            again = load(tmp_path / "saved")
            torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
            assert config_of(again).weight_dtype == "int4"


def test_options_go_on_top_of_those_that_were_saved(folder, tmp_path):
    qcompile.save(qcompile.load(folder, weight_dtype="fp8"), tmp_path)
    config = config_of(AutoModel.from_pretrained(tmp_path, **quantized(kv_cache_dtype="int8")))
    assert (config.weight_dtype, config.kv_cache_dtype) == ("fp8", "int8")


def test_a_saved_folder_loads_only_once_qcompile_is_imported(folder, tmp_path):
    qcompile.load(folder).save_pretrained(tmp_path, max_shard_size="30KB")
    code = """
        import sys
        from transformers import AutoModel
        try:
            AutoModel.from_pretrained(sys.argv[1], ignore_mismatched_sizes=True)
        except OSError:
            print("refused")
        import qcompile
        print(type(AutoModel.from_pretrained(sys.argv[1]).embed_tokens).__name__)
    """
    assert run_python(code, tmp_path).split() == ["refused", "QuantizedEmbedding"]


def test_a_plug_in_is_imported_right_after_its_library(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "some_library.py").write_text("plug_ins = []")
    (tmp_path / "some_plug_in.py").write_text("import some_library as x; x.plug_ins += [1]")
    import_after("some_library", "some_plug_in")
    assert "some_library" not in sys.modules
    assert importlib.import_module("some_library").plug_ins == [1]


@pytest.mark.parametrize("tied", [True, False])
def test_another_class_takes_the_saved_body_and_gets_a_float_head(tmp_path, tied):
    model = tiny(transformers.LlamaForCausalLM, tie_word_embeddings=tied, pad_token_id=0)
    qcompile.save(model, tmp_path)
    expected = result(qcompile.load(tmp_path).model)
    assert torch.equal(result(qcompile.load(tmp_path, model_class=AutoModel)), expected)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=64)
    assert torch.equal(result(classifier.model), expected)
    assert classifier.score.weight.requires_grad


def test_a_saved_model_never_gets_random_weights(folder, tmp_path):
    qcompile.save(qcompile.load(folder), tmp_path)
    for kind in (AutoModel, AutoModelForCausalLM):
        with pytest.raises(ValueError, match=r"tensor \S*layers\.2\.\S+ is missing"):
            kind.from_pretrained(tmp_path, num_hidden_layers=3)


def test_a_pickled_checkpoint_is_packed_too(folder):
    expected = result(qcompile.load(folder))
    torch.save(
        AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    model = AutoModelForCausalLM.from_pretrained(folder, **quantized())
    assert not float_matrices(model)
    assert torch.equal(result(model), expected)


def test_another_tools_checkpoint_loads_through_from_pretrained(tmp_path):
    qcompile.save(llama(), tmp_path, "compressed-tensors")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **quantized())
    assert torch.equal(result(model), result(qcompile.load(tmp_path)))


@pytest.mark.parametrize("kind", ["Gemma2ForCausalLM", "BartForCausalLM"])
def test_a_tied_embedding_of_the_models_own_class_is_packed_and_saved_once(tmp_path, kind):
    sizes = {"head_dim": 16, "scale_embedding": True, "decoder_layers": 1, "decoder_ffn_dim": 64}
    (model := tiny(getattr(transformers, kind), **sizes)).save_pretrained(tmp_path / "float")
    qcompile.save(model, tmp_path)
    original = model.get_input_embeddings()
    for loaded in map(qcompile.load, (tmp_path / "float", tmp_path)):
        assert isinstance(table := loaded.get_input_embeddings(), QuantizedEmbedding)
        assert table.weight is loaded.lm_head.weight
        assert error(table(IDS), original(IDS)) < 0.01
    loaded.resize_token_embeddings(260, mean_resizing=False)
    assert type(loaded.get_input_embeddings()) is type(original)
    assert error(loaded.get_input_embeddings()(IDS), original(IDS)) < 0.01


def test_dequantize_and_casts_give_what_they_do_for_other_models(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **quantized())
    expected = result(model.float())
    assert len(float_matrices(model.dequantize().float())) == 15
    assert error(model(IDS).logits, expected) < 0.03


@torch.enable_grad()
def test_a_trainer_trains_an_adapter_that_loads_onto_the_quantized_model(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, **quantized())
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    loss = as_written(model, IDS, labels=IDS).loss
    arguments = transformers.TrainingArguments(
        tmp_path / "run", use_cpu=True, report_to=[], max_steps=4, learning_rate=0.02
    )
    data = [{"input_ids": IDS[0], "labels": IDS[0]}]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert as_written(model.eval(), IDS, labels=IDS).loss < loss
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "run/checkpoint-4", **quantized())
    assert torch.equal(result(again), result(model))


@torch.compiler.set_stance("force_eager")
def test_pipelines_and_sentence_transformers_load_and_save(encoder, tmp_path):
    def packed(model):
        return any(isinstance(module, QuantizedLinear) for module in model.modules())

    assert packed(
        transformers.pipeline("feature-extraction", encoder, model_kwargs=quantized()).model
    )
    for kind, source, run in (
        (sentence_transformers.SentenceTransformer, encoder, lambda m: m.encode(["a b"])),
        (sentence_transformers.CrossEncoder, tmp_path / "bert", lambda m: m.predict([("a", "b")])),
    ):
        model = kind(str(source), model_kwargs=quantized())
        model.save(str(tmp_path / kind.__name__), create_model_card=False)
        again = kind(str(tmp_path / kind.__name__))
        assert packed(model)
        assert packed(again)
        assert abs(run(again) - run(model)).max() <= (kind.__name__ == "CrossEncoder") * 1e-6


@torch.compiler.set_stance("force_eager")
def test_a_save_keeps_the_tokenizer_and_the_pooling(encoder, tmp_path):
    qcompile.save(qcompile.load(encoder), tmp_path / "saved")
    models = (
        sentence_transformers.SentenceTransformer(str(f)) for f in (tmp_path / "saved", encoder)
    )
    assert 0 < error(*(model.encode(["a b c"], convert_to_tensor=True) for model in models)) < 0.02


def test_a_checkpoints_own_code_runs_only_under_from_pretrained_and_is_saved(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (folder / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaModel\n"
        "class Settings(LlamaConfig): model_type = 'homemade'\n"
        "class Model(LlamaModel): config_class = Settings\n"
    )
    classes = {"AutoConfig": "mine.Settings", "AutoModel": "mine.Model"}
    entries = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(entries | {"model_type": "homemade", "auto_map": classes})
    )
    with pytest.raises(ValueError, match="own code is run"):
        qcompile.load(folder, trust_remote_code=True)
    model = AutoModel.from_pretrained(folder, trust_remote_code=True, **quantized())
    model.save_pretrained(tmp_path / "saved")
    again = AutoModel.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert isinstance(again.layers[0].mlp.up_proj, QuantizedLinear)
    assert torch.equal(result(again), result(model))


def test_a_misspelled_option_is_named(folder):
    for make in (qcompile.QuantizationConfig, lambda **options: qcompile.load(folder, **options)):
        with pytest.raises(TypeError, match="did you mean weight_dtype"):
            make(wieght_dtype="int4")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """The folder stands for a repository. Gives the place of what was downloaded from it."""

    def download(name, allow_patterns, revision, **_):
        assert (name, revision) == ("someone/model", "v1")
        (tmp_path / "v1").mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, tmp_path / "v1")
        return tmp_path / "v1"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path / "v1"


def test_load_downloads_only_what_it_reads_and_save_fetches_the_tokenizer(folder, hub, tmp_path):
    for name in ("consolidated.safetensors", "pytorch_model.bin", "tokenizer.json"):
        (folder / name).write_text("{}")
    model = qcompile.load("someone/model", revision="v1")
    assert {p.name for p in hub.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    qcompile.save(model, tmp_path / "saved")
    assert (tmp_path / "saved/tokenizer.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq' is not"),
        ({"quant_method": "gptq", "dynamic": {".*up_proj": {"bits": 3}}}, "bits=3 is not"),
        ({"quant_method": "awq", "group_size": 8}, "multiples of 32"),
        ({"load_in_8bit": True, "load_in_4bit": False}, "load_in_8bit=True is not"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "'mlx' is not"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "multiples of 128"),
        ({"quant_method": "compressed-tensors", "format": "lut-b"}, "'lut-b' is not"),
    ],
)
def test_a_format_is_refused_by_name_before_its_weights_download(folder, hub, settings, message):
    entries = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(entries | {"quantization_config": settings}))
    with pytest.raises(ValueError, match=message):
        qcompile.load("someone/model", revision="v1")
    assert not list(hub.glob("*.safetensors"))
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained(folder, **quantized())


def test_settings_inside_text_config_count(tmp_path):
    text, vision = llama().config, tiny(transformers.CLIPVisionModel, image_size=32).config
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    qcompile.save(
        transformers.LlavaForConditionalGeneration(config), tmp_path, "compressed-tensors"
    )
    expected = result(qcompile.load(tmp_path))
    entries = json.loads((tmp_path / "config.json").read_text())
    entries["text_config"]["quantization_config"] = entries.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(entries))
    assert torch.equal(result(qcompile.load(tmp_path)), expected)
    kind = transformers.AutoModelForImageTextToText
    assert torch.equal(result(kind.from_pretrained(tmp_path, **quantized())), expected)
