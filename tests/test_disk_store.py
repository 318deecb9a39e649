"""`cache_dir`: a stored constant is never stale, and a broken store costs only time."""

import copy
import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import INT8_ERROR, as_written, error, mlp, run_python

import qcompile
from qcompile.weights import disk
from qcompile.weights.store import Folded


def constants(folder):
    return [entry for entry in disk.entries(folder) if ".qconst" in entry.name]


def run_copy(model, folder, **options):
    x = torch.linspace(-1, 1, 320).view(5, 64)
    result = qcompile.compile(copy.deepcopy(model), cache_dir=folder, **options)(x)
    assert 0 < error(result, model(x)) < INT8_ERROR
    return result


def test_a_second_copy_maps_the_stored_constants(tmp_path, monkeypatch):
    model = mlp()
    first = run_copy(model, tmp_path)
    monkeypatch.delattr(Folded, "_prepare")
    second = qcompile.compile(copy.deepcopy(model), cache_dir=tmp_path)
    assert torch.equal(second(torch.linspace(-1, 1, 320).view(5, 64)), first)
    assert all(str(entry) in Path("/proc/self/maps").read_text() for entry in constants(tmp_path))


def test_other_weights_options_or_cpus_get_their_own_entries(tmp_path, monkeypatch):
    model = mlp()
    run_copy(model, tmp_path)
    run_copy(mlp(), tmp_path)
    run_copy(model, tmp_path, kernels="aten")
    monkeypatch.setenv("QCOMPILE_ISA", "portable")
    run_copy(model, tmp_path, activation_scheme="none")
    assert len(constants(tmp_path)) == 8


DAMAGE = {
    "truncated": lambda data, other: data[:1000],
    "empty": lambda data, other: b"",
    "one byte": lambda data, other: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "another entry": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    model = mlp()
    expected = run_copy(model, tmp_path)
    entry, other = constants(tmp_path)
    data = entry.read_bytes()
    entry.write_bytes(DAMAGE[damage](data, other.read_bytes()))
    assert torch.equal(run_copy(model, tmp_path), expected)
    assert entry.read_bytes() == data


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    run_copy(mlp(), tmp_path / "file" / "cache")


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    run_copy(mlp(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_updates_do_not_fill_the_disk(tmp_path):
    model, x = qcompile.compile(mlp(), cache_dir=tmp_path), torch.randn(5, 64)
    for _ in range(5):
        model[0].weight.data.add_(0.01)
        assert error(model(x), as_written(model, x)) < INT8_ERROR
    assert len(constants(tmp_path)) == 2


def test_four_processes_share_a_folder_and_a_config_hash(tmp_path):
    code = """
        import torch, qcompile, support
        torch.manual_seed(0)
        model, x = qcompile.compile(support.mlp()), torch.randn(5, 64)
        with torch.no_grad():
            assert support.error(model(x), support.as_written(model, x)) < support.INT8_ERROR
            print(float(model(x).sum()), qcompile.explain(model).config_hash)
    """
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run_python, code, QCOMPILE_CACHE_DIR=str(tmp_path)) for _ in range(4)]
    assert len({run.result() for run in runs}) == 1
    assert len(constants(tmp_path)) == 2
