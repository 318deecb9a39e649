"""qcompile's own format, which no CPU or kernel layout enters. docs/checkpoints.md describes it."""

from typing import Any

import torch
from torch import Tensor

from ..formats.conditioning import MOST_DIRECTIONS, Conditioning
from ..formats.format import Quantized
from ..formats.rotation import padded_size
from ..formats.table import parse_format
from .reader import INT32, Reader

VERSION = 2
METADATA_KEY = "qcompile"
SAVED_OPTIONS = ("weight_dtype", "activation_scheme", "attention_dtype", "group_size", "skip")
"""Those that decide a model's results."""


def encode(weight: Quantized) -> dict[str, Tensor]:
    format, inputs, codes, scales, zeros, order, conditioning = weight
    codes = format.code_type.join(codes)
    parts = {"codes": codes, "scales": scales, "zeros": zeros, "order": order}
    if format.conditioned:
        # Empty tensors for none, so that one which went missing is noticed.
        none = torch.empty(0, inputs, dtype=torch.bfloat16)
        parts |= (
            conditioning or Conditioning(none.flatten(), none, torch.empty(len(codes), 0))
        )._asdict()
    return {name: tensor for name, tensor in parts.items() if tensor is not None}


class Own(Reader):
    markers = ("codes",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if (version := self.settings.get("version")) not in range(1, VERSION + 1):
            self.refuse(
                f"format version {version} needs a newer qcompile; this reads up to {VERSION}"
            )

    def features(self, layer: str) -> tuple[int, ...]:
        return tuple(self.settings["layers"][layer]["shape"])

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        try:
            format, shape = (
                parse_format(self.settings["layers"][layer]["format"]),
                self.features(layer),
            )
        except (KeyError, ValueError) as error:
            self.tensors.fail(f"{layer}.codes", f"has no valid entry in the metadata: {error}")
        if shape != (outputs, inputs):
            self.tensors.fail(
                f"{layer}.codes", f"is {shape}, but the config calls for {outputs, inputs}"
            )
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
        return Quantized(format, inputs, codes, scales, zeros, order, conditioning)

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
