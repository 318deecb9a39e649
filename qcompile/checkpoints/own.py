"""qcompile's own format, which no CPU or kernel layout enters. docs/checkpoints.md describes it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats.conditioning import MOST_DIRECTIONS, Conditioning
from ..formats.format import Format, Quantized
from ..formats.rotation import padded_size
from ..formats.table import parse_format
from .files import parse_json
from .folder import CheckpointError
from .reader import INT32, Reader
from .settings import METHOD
from .tensors import SafeTensors, Tensors

VERSION = 3
METADATA_KEY = "qcompile"
SAVED_OPTIONS = ("weight_dtype", "activation_scheme", "attention_dtype", "group_size", "skip")
"""Those that decide a model's results."""


def encode(weight: Quantized) -> dict[str, Tensor]:
    format, inputs, codes, scales, zeros, order, conditioning, *_ = weight
    codes = format.code_type.join(codes)
    parts = {"codes": codes, "scales": scales, "zeros": zeros, "order": order}
    parts |= {name: getattr(weight, name) for name in format.extra_parts(inputs)}
    if format.conditioned:
        # Empty tensors for none, so that one which went missing is noticed.
        none = torch.empty(0, inputs, dtype=torch.bfloat16)
        parts |= (
            conditioning or Conditioning(none.flatten(), none, torch.empty(len(codes), 0))
        )._asdict()
    return {name: tensor for name, tensor in parts.items() if tensor is not None}


def reader_of(tensors: Tensors, settings: Any) -> "Own | None":
    """None unless qcompile wrote the tensors. Each shard describes its own layers."""
    files = tensors.metadata if isinstance(tensors, SafeTensors) else {}
    parts = {f: parse_json(x[METADATA_KEY], f) for f, x in files.items() if METADATA_KEY in x}
    if not parts:
        return None
    source, first = next(iter(parts.items()))
    if (version := first.get("version")) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{source}: format version {version} needs a newer qcompile; this reads up to {VERSION}"
        )
    layers = {name: x for part in parts.values() for name, x in part.get("layers", {}).items()}
    # People edit config.json, so its options count before those that were saved.
    is_stated = isinstance(settings, dict) and settings.get("quant_method") == METHOD
    options = first.get("options", {}) | (settings if is_stated else {})
    return Own(first | {"layers": layers, "options": options}, source)


class Own(Reader):
    def __init__(self, settings: dict[str, Any], source: Path) -> None:
        self.settings, self.source = settings, source

    @property
    def default_options(self) -> dict[str, Any]:
        return {name: x for name, x in self.settings["options"].items() if name in SAVED_OPTIONS}

    def weights(self) -> list[str]:
        layers = self.settings["layers"]
        return [layer if len(self.features(layer)) == 3 else f"{layer}.weight" for layer in layers]

    def features(self, layer: str) -> tuple[int, ...]:
        return self._entry(layer)[1]

    def _entry(self, layer: str) -> tuple[Format, tuple[int, ...]]:
        try:
            entry = self.settings["layers"][layer]
            return parse_format(entry["format"]), tuple(map(int, entry["shape"]))
        except (KeyError, ValueError, TypeError) as error:
            self.tensors.fail(f"{layer}.codes", f"has no valid entry in the metadata: {error}")

    def matrix(
        self, key: str, shape: tuple[int, ...], expert: int | None, is_transposed: bool
    ) -> Quantized:
        format, found = self._entry(layer := key.removesuffix(".weight"))
        layer += "" if expert is None else f".{expert}"
        if found != shape:
            self.tensors.fail(f"{layer}.codes", f"is {found}, but the config calls for {shape}")
        outputs, inputs = shape[-2:]
        code_type, groups = format.code_type, (outputs, format.group_count(inputs))
        joined = outputs, padded_size(inputs) * code_type.bits // 8
        codes = code_type.split(self.tensors.read(f"{layer}.codes", joined, [code_type.dtype]))
        scales = self.tensors.read(f"{layer}.scales", groups, [format.scale_dtype])
        zeros = order = None
        if code_type.has_zeros:
            zeros = self.tensors.read(f"{layer}.zeros", groups, [torch.uint8])
        if format.ordered:
            order = self.tensors.read(f"{layer}.order", [inputs], INT32)
            if not (order.sort().values == torch.arange(inputs)).all():
                self.tensors.fail(f"{layer}.order", "is not a permutation")
        conditioning = self._conditioning(layer, outputs, inputs) if format.conditioned else None
        extras = {
            name: self.tensors.read(f"{layer}.{name}", [outputs, width], [dtype])
            for name, (dtype, width) in format.extra_parts(inputs).items()
        }
        weight = Quantized(format, inputs, codes, scales, zeros, order, conditioning, **extras)
        if (reason := code_type.why_malformed(weight)) is not None:
            self.tensors.fail(f"{layer}.scales", f"does not suit {format}: {reason}")
        return weight

    def _conditioning(self, layer: str, outputs: int, inputs: int) -> Conditioning | None:
        balance, directions, loadings = (f"{layer}.{part}" for part in Conditioning._fields)
        count = min([*self.tensors.shape(directions)[:1], MOST_DIRECTIONS])
        is_none = count == 0 and list(self.tensors.shape(balance)) == [0]
        conditioning = Conditioning(
            self.tensors.read(balance, [0 if is_none else inputs], [torch.bfloat16]),
            self.tensors.read(directions, [count, inputs], [torch.bfloat16]),
            self.tensors.read(loadings, [outputs, count], [torch.float32]),
        )
        return None if is_none else conditioning
