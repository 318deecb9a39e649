"""Reads a checkpoint for a model that has no values yet. Every tensor must find its place."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..config import Config
from ..formats import packing, rounding
from ..kernels.cpu.linear import allocate_packed
from ..kernels.cpu.memory import return_freed_memory
from ..kernels.interface import FLOATS
from ..weights.module_formats import round_and_pack
from ..weights.slots import Slot, layouts_of, slots_of
from . import gathering, own
from .checkpoint import Checkpoint
from .completeness import check_complete
from .gathering import Bits
from .reader import Reader
from .ties import tie_groups
from .transformers_internals import Conversions

_WEIGHT_DTYPES = (*FLOATS, torch.float64)


class Builder:
    """A key is a tensor's name in the file, and a name is that in the model.

    The key of a quantized weight is the one that it would have in float.
    """

    def __init__(
        self, model: Any, checkpoint: Checkpoint, options: dict[str, Any], load: Any
    ) -> None:
        """`load` holds `from_pretrained`'s arguments."""
        if load.dtype not in FLOATS:
            raise ValueError(f"dtype must be float32, bfloat16 or float16, got {load.dtype}")
        devices = set((load.device_map or {"": "cpu"}).values())
        if len(devices) > 1 or "disk" in devices or load.device_mesh is not None:
            raise ValueError(f"qcompile loads a model onto one device, got {devices}")
        self.device, self.dtype = devices.pop(), load.dtype
        self.options = checkpoint.options(options)
        self.config = Config(**self.options)
        self.slots = slots_of(model)
        self.layouts = layouts_of(model, self.slots, self.config)
        self.bits: dict[str, Bits] = {}
        """By name. Tied weights have the same."""
        self.biases: dict[str, Tensor] = {}
        """By the weight's name, those that only the checkpoint has."""
        self.dequantized: list[str] = []
        """The names of quantized weights that the model gets in float, with their values."""

        self._model, self._checkpoint, self._tensors = model, checkpoint, checkpoint.tensors
        self._expected: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._ties = tie_groups(model)
        self._allows_other_shapes = load.ignore_mismatched_sizes
        is_own = isinstance(checkpoint.reader, own.Own)
        self._conversions: Conversions = (
            Conversions(model, load.weight_mapping or [], is_own)
            if checkpoint.conversions is None
            else checkpoint.conversions(model)
        )
        self._floats: dict[str, Tensor] = {}
        self._restored: dict[str, Tensor] = {}
        """By key, quantized weights that must be converted in float."""
        self._unused: dict[str, str] = {}
        """From the name that a tensor would have in the model to its key."""
        self._present: set[str] = set()

    @property
    def packed_names(self) -> list[str]:
        return [name for name, x in self.slots.items() if name in self.bits and x.is_replaceable]

    def read(self) -> dict[str, Tensor]:
        """Packs what it can, and returns the rest by name."""
        reader, unread = self._checkpoint.reader, self._tensors.unread
        quantized = {} if reader is None else self._by_target(reader.weights())
        if reader is None:
            self._drop_copies()
        self._present = {*quantized, *self._by_target(unread)}
        if reader is not None:
            # The largest first, while there is the most room for its unpacked codes.
            for name in sorted(quantized, key=self._size, reverse=True):
                self._read_quantized(reader, name, quantized[name])
                return_freed_memory()
            for key in [key for key in unread if key.endswith(reader.unused)]:
                if self._conversions.target(key) not in self._expected:
                    del unread[key]
        for name, keys in self._by_target([*unread, *self._restored]).items():
            self._read_float(name, keys)
        floats, self._floats = self._floats, {}
        found = {other for name in [*floats, *self.bits] for other in self._ties.get(name, ())}
        if self._checkpoint.is_strict:
            check_complete(
                self._model, self._checkpoint, self._expected.keys() - found, self._unused
            )
        return floats | dict.fromkeys(self._unused, torch.empty(0))

    def _by_target(self, keys: Iterable[str]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for key in sorted(keys, key=self._conversions.order):
            groups[self._conversions.target(key)].append(key)
        return groups

    def _drop_copies(self) -> None:
        """Some files hold a tied weight under each of its names."""
        firsts: dict[str, str] = {}
        for name, (key, *others) in self._by_target(self._tensors.unread).items():
            is_tied = name in self.slots and len(self._ties[name]) > 1 and not others
            if is_tied and (first := firsts.setdefault(self._ties[name][0], key)) != key:
                self._tensors.drop_if_equal(key, first)

    def _size(self, name: str) -> int:
        return math.prod(self.slots[name].shape[-2:]) if name in self.slots else 0

    def _read_quantized(self, reader: Reader, name: str, keys: list[str]) -> None:
        if name not in self._expected:
            self._unused[name] = reader.discard(keys)
            return
        packed = self._pack_quantized(reader, name, keys) if name in self.slots else None
        for target, bits in (packed or {}).items():
            self._place(target, bits, None)
        for key in keys:
            if packed is None:
                self._restored[key] = reader.values(key).to(self.dtype)
            if key in self._tensors.unread:
                self._tensors.fail(key, "is a second weight for a layer that is stored quantized")
            self._read_extra_bias(key, name if packed and len(keys) == len(packed) == 1 else None)

    def _pack_quantized(self, reader: Reader, name: str, keys: list[str]) -> dict[str, Bits] | None:
        slot, shape = self.slots[name], reader.shape(keys[0], False)
        try:
            if len(keys) > 1 or not self._conversions.is_direct(keys[0], shape):
                return gathering.read_converted(reader, keys, self._conversions.convert, self.slots)
            if self._allows_other_shapes and sorted(shape) != sorted(slot.shape):
                return None
            return {name: gathering.read_directly(reader, keys[0], slot)}
        except gathering.MixedFormats as formats:
            warnings.warn(f"{name} is held in float, since it joins {formats}", stacklevel=1)
            return None

    def _read_extra_bias(self, key: str, name: str | None) -> None:
        """Some tools write a bias for every layer, most often of zeros."""
        bias_key = f"{key.removesuffix('.weight')}.bias"
        is_there = bias_key in self._tensors.unread
        if not is_there or self._conversions.target(bias_key) in self._expected:
            return
        slot = self.slots.get(name or "")
        is_layer = slot is not None and slot.kind == "linear" and slot.is_replaceable
        bias = self._tensors.read(bias_key, slot.shape[:1] if slot and is_layer else None, FLOATS)
        if bias.any():
            if name is None or not is_layer:
                self._tensors.fail(bias_key, f"has no place in {type(self._model).__name__}")
            self.biases[name] = bias

    def _read_float(self, name: str, keys: list[str]) -> None:
        if name not in self._expected:
            self._unused[name] = keys[0]
            return
        is_restored = any(key in self._restored for key in keys)
        try:
            results = self._conversions.convert({key: self._read(key, name) for key in keys})
        except (RuntimeError, IndexError) as error:
            self._tensors.fail(keys[0], f"and its like do not make up {name}: {error}")
        for target, tensor in results.items():
            if (expected := self._expected.get(target)) is None:
                self._unused[target] = keys[0]
            elif tensor.shape != expected.shape and not self._allows_other_shapes:
                found = f"has shape {list(tensor.shape)}" + f" as {target}" * (len(keys) > 1)
                self._tensors.fail(
                    keys[0], f"{found}, but the config calls for {list(expected.shape)}"
                )
            elif is_restored or tensor.shape != expected.shape:
                self._floats[target] = tensor
                self.dequantized += [target] * is_restored
            else:
                self._place(target, None, tensor)

    def _read(self, key: str, name: str) -> Tensor:
        tensor = self._restored.pop(key) if key in self._restored else self._tensors.read(key)
        if isinstance(self._expected[name], nn.Parameter) and tensor.dtype not in _WEIGHT_DTYPES:
            cause = "has no scale under a name that the stated quantization format gives it"
            self._tensors.fail(key, f"is {tensor.dtype}, and {cause}")
        return tensor

    def _place(self, name: str, bits: Bits | None, values: Tensor | None) -> None:
        """Gives a weight, packed or in float, to its parameter and to those tied to it."""
        # A tied layer with a tensor of its own in the file may have other values.
        names = [n for n in self._ties[name] if n == name or n not in self._present]
        names = [n for n in names if n == name or not (n in self.bits or n in self._floats)]
        slots = {n: self.slots[n] for n in names if n in self.slots}
        source = slots.get(name)
        if bits is None:
            if (chosen := next((n for n in slots if n in self.layouts), None)) is None:
                self._floats[name] = values  # type: ignore[assignment]
                return
            source = slots[chosen]
            bits = _round(source.oriented(values), self.layouts[chosen])  # type: ignore[arg-type]
        assert source is not None
        for other in names:
            slot = slots.get(other)
            if slot is not None and slot.is_transposed == source.is_transposed:
                if slot.is_replaceable or values is None or other in self.layouts:
                    self.bits[other] = bits
                if slot.is_replaceable:
                    continue
            # A weight that stays in float has the rounded values too, as it will after a save.
            exact = None if other in self.bits else values
            self._floats[other] = _values(bits, source, self.dtype) if exact is None else exact


def _round(weight: Tensor, layout: Any) -> Bits:
    weight = weight if weight.dtype in FLOATS else weight.float()
    if weight.dim() == 2:
        return Bits(round_and_pack(weight, layout), layout)
    packed = allocate_packed(layout, len(weight))
    for expert, matrix in zip(packed, weight, strict=True):
        expert.copy_(round_and_pack(matrix, layout))
    return Bits(packed, layout)


def _values(bits: Bits, slot: Slot, dtype: torch.dtype) -> Tensor:
    matrices = bits.packed.view(-1, *bits.packed.shape[-2:])
    values = [rounding.dequantize(packing.unpack(x, bits.layout)).to(dtype) for x in matrices]
    return slot.as_stored(torch.stack(values).view(slot.shape)).contiguous()
