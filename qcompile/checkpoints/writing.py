"""Writes a model in qcompile's own format, one shard at a time."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from ..config import Config
from ..formats import packing
from ..formats.format import Layout
from ..weights.module_formats import round_and_pack
from ..weights.slots import Slot, layouts_of, slots_of
from . import contents, own
from .files import OWN_WEIGHTS, index_of


class _Entry(NamedTuple):
    """The tensors of one weight, which stay in one shard, and what the metadata says of them."""

    tensors: dict[str, Tensor]
    layers: dict[str, Any]


def write_weights(
    model: Any, config: Config, ties: Mapping[str, list[str]], metadata: dict[str, Any],
    folder: Path, shard_size: int,
) -> str:  # fmt: skip
    """Returns the name of the file, or of the shards' index. `ties` are those of the config."""
    shards: list[list[str]] = []
    total = 0
    for tensors, layers in _shards(_entries(model, config, ties), shard_size):
        described = json.dumps(metadata | {"version": own.VERSION, "layers": layers})
        safetensors.torch.save_file(
            tensors, folder / str(len(shards)), {own.METADATA_KEY: described}
        )
        shards.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    if len(shards) == 1:
        return (folder / "0").rename(folder / OWN_WEIGHTS).name
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"qcompile-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / index_of(OWN_WEIGHTS)).write_text(json.dumps(index, indent=2))
    return index_of(OWN_WEIGHTS)


def _shards(entries: Iterator[_Entry], limit: int) -> Iterator[_Entry]:
    shard, size = _Entry({}, {}), 0
    for tensors, layers in entries:
        added = sum(tensor.nbytes for tensor in tensors.values())
        if shard.tensors and size + added > limit:
            yield shard
            shard, size = _Entry({}, {}), 0
        shard.tensors.update(tensors)
        shard.layers.update(layers)
        size += added
    yield shard


def _entries(model: Any, config: Config, ties: Mapping[str, list[str]]) -> Iterator[_Entry]:
    """A tied weight is stored once, under its embedding's name, which every class of model has."""
    state, slots = contents.named_state(model), slots_of(model)
    layouts = layouts_of(model, slots, config)
    done: set[str] = set()
    seen: set[int] = set()
    for name, (tensor, holder) in state.items():
        if name in done:
            continue
        tied = [n for n in ties.get(name, [name]) if n in state and state[n][0] is tensor]
        rounded = next((n for n in tied if n in layouts), None)
        if contents.is_packed_weight(tensor, holder):
            done.update(tied)
            yield _quantized(name, tensor.detach().cpu(), holder.layout)
        elif rounded is not None and _can_share(name, rounded, slots, layouts):
            done.update(n for n in tied if _can_share(n, rounded, slots, layouts))
            yield _quantized(name, _bits(slots[rounded], layouts[rounded]), layouts[rounded])
        else:
            done.update(
                n for n in tied if not rounded or not _can_share(n, rounded, slots, layouts)
            )
            # safetensors refuses two names for one storage.
            values = tensor.detach().cpu().contiguous()
            yield _Entry({name: values.clone() if id(tensor) in seen else values}, {})
            seen.add(id(tensor))


def _can_share(
    name: str, rounded: str, slots: Mapping[str, Slot], layouts: Mapping[str, Layout]
) -> bool:
    slot = slots.get(name)
    if slot is None or slot.is_transposed != slots[rounded].is_transposed:
        return False
    return name in layouts or (slot.kind == "table" and slot.is_replaceable)


def _bits(slot: Slot, layout: Layout) -> Tensor | list[Tensor]:
    if (calibrated := contents.calibrated_bits(slot.module, slot.attribute, layout)) is not None:
        return calibrated
    weight = slot.oriented(slot.parameter).cpu()
    if weight.dim() == 2:
        return round_and_pack(weight, layout)
    return [round_and_pack(matrix, layout) for matrix in weight]


def _quantized(name: str, bits: Tensor | list[Tensor], layout: Layout) -> _Entry:
    layer, shape = name.removesuffix(".weight"), list(layout[1:])
    if isinstance(bits, Tensor) and bits.dim() == 2:
        matrices = {layer: bits}
    else:
        matrices, shape = {f"{layer}.{i}": x for i, x in enumerate(bits)}, [len(bits), *shape]
    tensors = {
        f"{prefix}.{part}": tensor.contiguous().clone()
        for prefix, packed in matrices.items()
        for part, tensor in own.encode(packing.unpack(packed, layout)).items()
    }
    return _Entry(tensors, {layer: {"format": str(layout.format), "shape": shape}})
