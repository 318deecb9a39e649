"""Opens a GGUF file as a checkpoint."""

import contextlib
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import gguf
import torch
from torch import Tensor

from ...formats import rows
from ...formats.conditioning import row_blocks
from ...formats.format import Quantized
from .. import transformers_internals as internals
from ..checkpoint import Checkpoint
from ..folder import CheckpointError
from ..hub import Source
from ..opening import Opened
from ..reader import Reader
from ..tensors import Tensors
from .architectures import ROPE_FACTORS, config_entries, llama3_scaling
from .header import Header, read_header
from .types import FLOATS, QUANTIZED


def open_gguf(source: Source, name: str, closing: contextlib.ExitStack) -> Opened:
    internals.insist_on(internals.FOR_GGUF, "reading a GGUF file")
    with source.preview(name) as stream:
        if stream is not None:
            _describe(stream, Path(source.name, name))
    path = source.fetch([name]) / name
    stream = closing.enter_context(path.open("rb"))
    header, entries = _describe(stream, path)
    tensors = _Tensors(header, stream, path)
    if ROPE_FACTORS in tensors:
        scaling = llama3_scaling(tensors.read(ROPE_FACTORS), entries)
        if scaling is None or entries.setdefault("rope_scaling", scaling) is not scaling:
            tensors.fail(ROPE_FACTORS, "scales the rotary embedding otherwise than Llama 3 does")
    is_quantized = any(entry.type in QUANTIZED for entry in header.entries.values())
    reader = _Reader({}, path).on(tensors) if is_quantized else None
    conversions = functools.partial(_Conversions, header.metadata["general.architecture"], entries)
    return Opened(Checkpoint(tensors, reader, True, conversions), dict(entries), None, path)


def _describe(stream: BinaryIO, path: Path) -> tuple[Header, dict[str, Any]]:
    """Refuses all that the header alone shows to be unreadable."""
    header = read_header(stream, path)
    if header.metadata.get("split.count", 1) not in (0, 1):
        raise CheckpointError(f"{path} is one of several parts; join them with llama-gguf-split")
    for name, entry in header.entries.items():
        if entry.type not in QUANTIZED | FLOATS:
            raise CheckpointError(
                f"{path}: tensor {name} is {entry.type}, which is not supported; qcompile reads "
                f"{[*QUANTIZED, *FLOATS]}"
            )
    return header, config_entries(header, path)


class _Tensors(Tensors):
    def __init__(self, header: Header, stream: BinaryIO, path: Path) -> None:
        super().__init__(dict.fromkeys(header.entries, path))
        self.entries, self._stream = header.entries, stream

    def rows(self, name: str, chosen: slice) -> Tensor:
        """The bytes of some rows, counted through all of a stack."""
        entry = self.entries[name]
        data = torch.empty(chosen.stop - chosen.start, entry.row_bytes, dtype=torch.uint8)
        self._stream.seek(entry.start + chosen.start * entry.row_bytes)
        if self._stream.readinto(data.numpy()) != data.numel():  # type: ignore[attr-defined]
            self.fail(name, "was cut off while it was read")
        return data

    def _shape(self, name: str) -> list[int]:
        return list(self.entries[name].shape)

    def _load(self, name: str, index: int | None) -> Tensor:
        shape, kind, *_ = self.entries[name]
        if kind not in FLOATS:
            self.fail(name, f"is {kind}, which only matrices may be")
        return self.rows(name, slice(0, math.prod(shape[:-1]))).view(FLOATS[kind]).view(shape)


class _Reader(Reader):
    tensors: _Tensors

    def weights(self) -> list[str]:
        return [name for name, entry in self.tensors.entries.items() if entry.type in QUANTIZED]

    def matrix(
        self, key: str, shape: tuple[int, ...], expert: int | None, is_transposed: bool
    ) -> Quantized:
        found, kind, *_ = self.tensors.entries[key]
        if found != shape:
            self.tensors.fail(
                key, f"has shape {list(found)}, but the config calls for {list(shape)}"
            )
        first, size = (
            (expert or 0) * shape[-2],
            gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1],
        )

        def part(block: slice) -> Quantized:
            data = self.tensors.rows(key, slice(first + block.start, first + block.stop))
            return QUANTIZED[kind](data.unflatten(1, (-1, size)))

        self.tensors.unread.pop(key, None)
        return rows.join(map(part, row_blocks(*shape[-2:])), shape[-2])


class _Conversions:
    """Does the job of `internals.Conversions`, with transformers' names and steps for GGUF."""

    order = str

    def __init__(self, architecture: str, entries: dict[str, Any], model: Any) -> None:
        kind = internals.GGUF_PROCESSORS.find().get(architecture, internals.GGUF_PROCESSOR.find())
        self._processor = kind(config=entries)
        # Given a real model, transformers builds gguf's table of names anew for each module in it.
        prefix = "model." if model.base_model is model else ""
        state = {prefix + name: None for name in model.state_dict()}
        flat = SimpleNamespace(config=model.config, state_dict=lambda: state, named_children=tuple)
        names = {"output.weight": "lm_head.weight"} | internals.GGUF_NAMES.find()(
            flat, self._processor
        )
        # gguf now has a name for a gate joined to its layer, so transformers misses the two halves.
        for name in state:
            self._processor.perform_fallback_tensor_mapping(names, "", "", name)
        self._names: dict[str, str] = {
            key: name.removeprefix(prefix) for key, name in names.items()
        }

    def target(self, key: str) -> str:
        return self._names.get(key) or self._names.get(key.removesuffix(".weight"), key)

    def is_direct(self, key: str, shape: tuple[int, ...]) -> bool:
        return False

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for key, tensor in tensors.items():
            values = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()
            done = self._processor.process(
                values, key, tensor_key_mapping=self._names, parsed_parameters={"tensors": results}
            )
            if done.name is not None:
                results[self.target(key)] = torch.from_numpy(done.weights)
        return results
