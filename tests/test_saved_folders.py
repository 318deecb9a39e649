"""A folder that people edit, that other tools write to, and whose saves are killed or overlap."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from support import error, tiny

import qcompile
from qcompile.checkpoints.tensors import Tensors

FILES = ["config.json", "generation_config.json", "qcompile.safetensors"]


def numbered(number):
    """A model that has its number in each of its three files."""
    model = tiny(transformers.LlamaForCausalLM, num_hidden_layers=1, bos_token_id=number)
    model.model.norm.weight.data.fill_(number)
    model.model.embed_tokens.weight.data.fill_(number)
    return model


def number_in(folder):
    model = qcompile.load(folder)
    weights = model.model.norm.weight[0], model.model.embed_tokens.weight[0, 0]
    settings = model.config.bos_token_id, model.generation_config.bos_token_id
    (number,) = {*settings, *map(int, weights)}
    return number


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_edits_to_the_configs_take_effect_in_a_folder_of_version_1(tmp_path):
    shutil.copytree(Path(__file__).parent / "saved/version-1-int8", tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "config.json", max_position_embeddings=77)
    edit(tmp_path / "generation_config.json", eos_token_id=7)
    model = qcompile.load(tmp_path)
    assert (model.config.max_position_embeddings, model.generation_config.eos_token_id) == (77, 7)


def test_an_edit_that_the_tensors_do_not_fit_is_refused(tmp_path):
    qcompile.save(tiny(transformers.LlamaForCausalLM), tmp_path)
    edit(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"layers\.1\.\S+ has no place"):
        qcompile.load(tmp_path)


def test_the_weights_file_loads_on_its_own(tmp_path):
    qcompile.save(numbered(3), tmp_path)
    for name in FILES[:2]:
        (tmp_path / name).unlink()
    assert number_in(tmp_path) == 3


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_newer_model_in_the_folder_is_not_ignored(tmp_path, shard_size):
    qcompile.save(numbered(1), tmp_path)
    numbered(2).save_pretrained(tmp_path, max_shard_size=shard_size)
    with pytest.raises(ValueError, match=r"more than one model, in qcompile\.safetensors and"):
        qcompile.load(tmp_path)


def test_the_index_of_deleted_shards_is_no_second_model(tmp_path):
    numbered(1).save_pretrained(tmp_path, max_shard_size="100KB")
    numbered(2).save_pretrained(tmp_path)
    assert number_in(tmp_path) == 2


def in_mid_load(monkeypatch, action):
    read, pending = Tensors.read, [action]

    def read_then_act(*args, **kwargs):
        tensor = read(*args, **kwargs)
        while pending:
            pending.pop()()
        return tensor

    monkeypatch.setattr(Tensors, "read", read_then_act)


@pytest.mark.parametrize("format", ["qcompile", "compressed-tensors"])
def test_a_load_keeps_the_model_that_it_started_with(tmp_path, monkeypatch, format):
    qcompile.save(numbered(1), tmp_path, format)
    in_mid_load(monkeypatch, lambda: qcompile.save(numbered(2), tmp_path, format))
    assert [number_in(tmp_path), number_in(tmp_path)] == [1, 2]


def test_a_load_fails_if_another_tool_writes_into_its_files(tmp_path, monkeypatch):
    numbered(1).save_pretrained(tmp_path)
    in_mid_load(monkeypatch, lambda: numbered(22).save_pretrained(tmp_path))
    with pytest.raises(ValueError, match="was written while it was read"):
        qcompile.load(tmp_path)


def test_saves_and_loads_may_overlap(tmp_path):
    models = [numbered(1), numbered(2)]
    qcompile.save(models[0], tmp_path)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(qcompile.save, model, tmp_path) for model in models * 6]
        while not saves[-1].done():
            assert number_in(tmp_path) in (1, 2)
    assert [save.result() for save in saves] == [None] * 12
    assert names_in(tmp_path) == FILES


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("step", "survived", "expected"),
    [("rename", 0, 1), ("replace", 0, 2), ("replace", 2, 2), ("rmdir", 0, 2)],
)
def test_a_killed_save_leaves_a_whole_model_and_the_next_cleans_up(
    tmp_path, step, survived, expected
):
    qcompile.save(numbered(1), tmp_path)
    model, original, calls = numbered(2), getattr(Path, step), iter(range(survived, -1, -1))

    def or_die(*args):
        return original(*args) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            setattr(Path, step, or_die)
            qcompile.save(model, tmp_path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert number_in(tmp_path) == expected
    qcompile.save(numbered(3), tmp_path)
    assert (number_in(tmp_path), names_in(tmp_path)) == (3, FILES)


def test_a_float_checkpoint_may_keep_its_pretraining_head(tmp_path):
    model = tiny(transformers.BertForPreTraining, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    entries = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(entries | {"architectures": ["BertForMaskedLM"]})
    )
    ids = torch.randint(256, (2, 9))
    assert 0 < error(qcompile.load(tmp_path)(ids).logits, model(ids).prediction_logits) < 0.03
