"""qcompile's own checkpoints, and float ones that are quantized as they load."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import error, tiny

import qcompile
from qcompile.cli import main
from qcompile.weights.layers import QuantizedEmbedding, QuantizedLinear

IDS = torch.arange(3, 27).view(2, 12)
CODES, SCALES = "model.embed_tokens.codes", "model.embed_tokens.scales"
SAVED = Path(__file__).with_name("saved")


def llama(**settings):
    return tiny(transformers.LlamaForCausalLM, **{"tie_word_embeddings": True} | settings)


def logits(model):
    return model(IDS).logits


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}
    change(tensors, metadata)
    safetensors.torch.save_file(tensors, path, metadata)


@pytest.mark.parametrize("weight_dtype", ["int8", "int4", "fp8"])
def test_save_then_load_gives_the_same_outputs(tmp_path, weight_dtype):
    model = qcompile.compile(llama(tie_word_embeddings=False), weight_dtype=weight_dtype)
    qcompile.save(model, tmp_path)
    loaded = qcompile.load(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    assert qcompile.explain(loaded).coverage == 1
    qcompile.save(loaded, tmp_path)
    assert torch.equal(logits(qcompile.load(tmp_path)), logits(model))


def test_a_sharded_float_checkpoint_loads_with_no_float_matrix(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = qcompile.load(tmp_path)
    assert [x.dtype for x in loaded.parameters() if x.dim() > 1] == [torch.int8] * 15
    assert isinstance(loaded.get_input_embeddings(), QuantizedEmbedding)
    assert loaded.get_input_embeddings().weight is loaded.lm_head.weight
    assert error(logits(loaded), logits(model)) < 0.03
    assert loaded.generate(IDS, max_new_tokens=3, min_new_tokens=3).shape == (2, 15)
    assert error(logits(qcompile.uncompile(loaded)), logits(model)) < 0.03


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        ("BertForMaskedLM", {}),
        ("GPT2LMHeadModel", {}),
        ("Gemma2ForCausalLM", {"head_dim": 16}),
        ("Phi3ForCausalLM", {"pad_token_id": 0}),
        ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 2}),
        ("T5ForConditionalGeneration", {"d_ff": 128, "num_decoder_layers": 2}),
    ],
)
def test_other_architectures_load_and_save(tmp_path, model_class, settings):
    model = tiny(getattr(transformers, model_class), **settings)
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    model.save_pretrained(tmp_path / "float")
    loaded = qcompile.load(tmp_path / "float")
    qcompile.save(loaded, tmp_path / "saved")
    with torch.compiler.set_stance("force_eager"):
        result = loaded(IDS, **inputs).logits
        assert 0 < error(result, model(IDS, **inputs).logits) < 0.05
        assert torch.equal(qcompile.load(tmp_path / "saved")(IDS, **inputs).logits, result)


def test_skipped_layers_stay_float_through_a_save(tmp_path):
    qcompile.save(qcompile.compile(llama(), skip=["*.mlp", "lm_head"]), tmp_path)
    loaded = qcompile.load(tmp_path)
    logits(loaded)
    packed = [name for name, m in loaded.named_modules() if isinstance(m, QuantizedLinear)]
    sites = qcompile.explain(loaded).sites
    assert packed == [site.name for site in sites if site.kernel and site.kind == "linear"]
    assert len(packed) == 8


@pytest.mark.parametrize(
    "name",
    ["version-1-int8", "version-1-int4", "version-2-int8", "version-3-moe", "version-3-nested"],
)
def test_a_model_saved_by_an_earlier_release_loads(name):
    expected = torch.tensor(json.loads((SAVED / name / "logits.json").read_text()))
    model = qcompile.uncompile(qcompile.load(SAVED / name))
    assert error(model(IDS[:1, :4]).logits[0, -1], expected) < 0.01


def test_nested_scales_that_were_edited_are_refused(tmp_path):
    shutil.copytree(SAVED / "version-3-nested", tmp_path, dirs_exist_ok=True)
    name = "model.layers.0.mlp.up_proj.scales"
    rewrite(tmp_path / "qcompile.safetensors", lambda tensors, _: tensors[name][7].mul_(1.01))
    with pytest.raises(ValueError, match=f"{name}.*no whole numbers"):
        qcompile.load(tmp_path)


@pytest.mark.parametrize("format", ["qcompile", "compressed-tensors"])
def test_a_failed_save_leaves_the_earlier_one_whole(tmp_path, monkeypatch, format):
    qcompile.save(llama(), tmp_path, format)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        qcompile.save(llama(), tmp_path, format)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("format", ["qcompile", "compressed-tensors"])
def test_a_float_checkpoint_is_never_overwritten(tmp_path, format):
    llama().save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        qcompile.save(llama(), tmp_path, format)


def test_a_truncated_file_and_its_cut_tensor_are_named(tmp_path):
    qcompile.save(llama(), tmp_path)
    path = tmp_path / "qcompile.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"qcompile\.safetensors is .* ends before tensor model\."):
        qcompile.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, m: t.pop(SCALES), r"embed_tokens\.scales is missing"),
        (lambda t, m: t.pop("model.norm.weight"), r"model\.norm\.weight is missing"),
        (lambda t, m: t.update({CODES: t[CODES][:-1]}), r"has shape \[255"),
        (lambda t, m: t.update({SCALES: t[SCALES].int()}), "is torch.int32"),
        (lambda t, m: m.update(qcompile='{"version": 4}'), "version 4 needs a newer qcompile"),
    ],
)
def test_a_damaged_checkpoint_gives_the_file_the_tensor_and_the_cause(tmp_path, change, message):
    qcompile.save(llama(), tmp_path)
    rewrite(tmp_path / "qcompile.safetensors", change)
    with pytest.raises(ValueError, match=rf"qcompile\.safetensors: .*{message}"):
        qcompile.load(tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, "'aqlm' is not"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits=3 is not"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "own code is run"),
        ({"intermediate_size": 96}, r"mlp\.\w+\.weight has shape"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, entries, message):
    llama().save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    with pytest.raises(ValueError, match=message):
        qcompile.load(tmp_path)


@pytest.mark.parametrize("write", [qcompile.save, lambda model, path: model.save_pretrained(path)])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.lut", "model.extra.weight"])
def test_a_tensor_that_nothing_reads_is_named(tmp_path, write, name):
    write(llama(), tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    rewrite(path, lambda tensors, _: tensors.update({name: torch.ones(4)}))
    with pytest.raises(ValueError, match=f"{name} has no place"):
        qcompile.load(tmp_path)


def test_a_float_weight_beside_a_quantized_one_is_refused(tmp_path):
    qcompile.save(llama(), tmp_path)
    extra = {"model.layers.0.mlp.up_proj.weight": torch.ones(128, 64)}
    rewrite(tmp_path / "qcompile.safetensors", lambda tensors, _: tensors.update(extra))
    with pytest.raises(ValueError, match=r"up_proj\.weight is a second weight"):
        qcompile.load(tmp_path)


def test_the_quantize_command_writes_a_model_with_its_tokenizer(tmp_path):
    source, out = tmp_path / "float", tmp_path / "out"
    llama().save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    assert main(["quantize", str(source), str(out), "-o", "weight_dtype=int4"]) == 0
    expected = logits(qcompile.load(source, weight_dtype="int4"))
    shutil.rmtree(source)
    assert torch.equal(logits(qcompile.load(out)), expected)
    assert (out / "tokenizer.json").exists()
