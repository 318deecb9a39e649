"""What the tripwire assumes of `c10::StorageImpl`."""

import gc
from pathlib import Path

import pytest
import torch

from qcompile.torch_internals.tensors import address
from qcompile.torch_internals.tripwire import is_allocated_by_torch, is_borrowed, tripwire


def mapped(path):
    path.write_bytes(bytes(64))
    return torch.from_file(str(path), size=16)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_wire_survives_reads_and_no_write(is_mapped, tmp_path):
    weight = mapped(tmp_path / "weight") if is_mapped else torch.zeros(16)
    start, wire = weight.data_ptr(), tripwire(weight.untyped_storage())
    for total in range(3):
        assert not wire.is_armed
        wire.arm()
        assert (weight.sum(), address(weight)) == (total, start)
        assert wire.is_armed
        weight.data[total] = 1
    assert weight.data_ptr() == start


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_file_is_mapped_for_as_long_as_its_storage_lives(is_removed, tmp_path):
    weight = mapped(tmp_path / "weight")
    storage = weight.untyped_storage()
    wire = storage.wire = tripwire(storage)
    wire.arm()
    if is_removed:
        wire.remove(storage)
        del storage.wire
    del wire, storage
    gc.collect()
    assert weight.sum() == 0
    del weight
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_memory_is_told_apart_by_its_owner(tmp_path):
    kinds = torch.ones(4), mapped(tmp_path / "weight"), torch.from_numpy(torch.ones(4).numpy())
    storages = [tensor.untyped_storage() for tensor in kinds]
    assert list(map(is_allocated_by_torch, storages)) == [True, False, False]
    assert list(map(is_borrowed, storages)) == [False, False, True]
