"""A saved model, for an engine that reads only float checkpoints.

The engine gets each weight's values, and renames, joins, reorders and shards them in its own way.
A row that comes through whole is then recognized by its values, and gets its saved bits back.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from ..formats import rows
from ..formats.format import Quantized
from ..formats.rounding import dequantize
from ..weights.slots import Slot, slots_of
from .architecture import config_class_for, model_class_for, skeleton_of
from .completeness import check_complete
from .folder import CheckpointError, Snapshot
from .hub import Source
from .opening import open_folder
from .own import Own
from .ties import tie_groups
from .transformers_internals import as_published


class _Matrix(NamedTuple):
    in_features: int
    checksums: Tensor
    """Of its rows' values, sorted."""
    rows: Tensor
    """The row of each checksum."""
    read: Callable[[], Quantized]


class SavedModel:
    """Keeps its files open for as long as it lives."""

    def __init__(self, source: Source) -> None:
        closing = contextlib.ExitStack()
        weakref.finalize(self, closing.close).atexit = False
        self._opened = open_folder(source, None, closing)
        if not isinstance(reader := self._opened.checkpoint.reader, Own):
            raise CheckpointError(f"{source.name} holds no model that qcompile saved")
        self.reader = reader
        self.options = self._opened.checkpoint.options({})
        self._matrices: list[_Matrix] = []

    def floats(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The tensors as its architecture's float checkpoints have them, a module at a time."""
        checkpoint, entries, _, file = self._opened
        config = config_class_for(entries, file).from_dict(entries)
        model = skeleton_of(model_class_for(config, file), config)
        slots, quantized = slots_of(model), set(self.reader.weights())
        parts = tuple(f"{key.removesuffix('.weight')}." for key in quantized)
        names = {name for name in checkpoint.tensors.files if not name.startswith(parts)}
        names |= {f"{part}bias" for part in parts if f"{part}bias" in checkpoint.tensors}
        places, ties = model.state_dict(), tie_groups(model)
        unused = (names - places.keys()) | (quantized - slots.keys())
        found = {other for name in (names | quantized) - unused for other in ties[name]}
        check_complete(model, checkpoint, places.keys() - found, {name: name for name in unused})

        def read(name: str) -> Tensor:
            if name in quantized:
                return self._values(name, slots[name], dtype)
            return checkpoint.tensors.read(name, places[name].shape)

        # A conversion may join the layers of one parent, such as attention's.
        present = (name for name in places if name in names or name in quantized)
        with Snapshot(file.parent):
            for _, group in itertools.groupby(present, lambda name: name.split(".")[:-2]):
                yield from as_published(model, {name: read(name) for name in group}).items()

    def bits_of(self, matrix: Tensor) -> Quantized | None:
        """None unless each row is zero padding, or a row of one matrix that `floats` has given."""
        checksums, is_padding = _checksums(matrix), ~matrix.any(1)
        for saved in reversed(self._matrices):
            if saved.in_features == matrix.shape[1]:
                places = torch.searchsorted(saved.checksums, checksums).clamp_max(
                    len(saved.rows) - 1
                )
                if ((saved.checksums[places] == checksums) | is_padding).all():
                    return rows.cleared(rows.select(saved.read(), saved.rows[places]), is_padding)
        return None

    def _values(self, key: str, slot: Slot, dtype: torch.dtype) -> Tensor:
        values = torch.empty(slot.shape, dtype=dtype)
        for index, matrix in enumerate(values.view(-1, *slot.shape[-2:])):
            expert = index if slot.kind == "stack" else None
            read = functools.partial(self.reader.matrix, key, slot.shape, expert, False)
            matrix.copy_(dequantize(read()))
            self._matrices.append(_Matrix(slot.shape[-1], *_checksums(matrix).sort(), read))
        return slot.as_stored(values)


def _checksums(matrix: Tensor) -> Tensor:
    data = matrix.contiguous().view(torch.uint8).numpy()
    return torch.tensor([xxhash.xxh3_64_intdigest(row) - 2**63 for row in data])
