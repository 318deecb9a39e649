"""bitsandbytes' NF4, with or without its second rounding of the scales."""

import json
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...formats.blocks import Nf4
from ...formats.format import FACTOR_WIDTH, Quantized
from ..reader import Reader, in_blocks

_STATE = ".weight.quant_state.bitsandbytes__nf4"
_FLOAT32 = (torch.float32,)


class Bitsandbytes(Reader):
    markers: ClassVar = {_STATE: ".weight"}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setting(self.settings, "load_in_8bit", False, False)
        self.setting(self.settings, "bnb_4bit_quant_type", "fp4", "nf4")

    def features(self, layer: str) -> tuple[int, ...]:
        return tuple(self._state(layer)["shape"])

    def read(self, layer: str, outputs: int, inputs: int) -> Quantized:
        name, state, size = f"{layer}.weight", self._state(layer), outputs * inputs
        if state["shape"] != [outputs, inputs]:
            self.tensors.fail(
                name, f"is {state['shape']}, but the config calls for {[outputs, inputs]}"
            )
        if self.tensors.read(f"{name}.quant_map", [16], _FLOAT32).tolist() != list(Nf4.table):
            self.tensors.fail(f"{name}.quant_map", "does not hold the values of NF4")
        # Blocks run on from one row into the next, so a group is what both are multiples of.
        block = state["blocksize"]
        width = math.gcd(block, self.whole_groups(name, inputs, 16) * 16, FACTOR_WIDTH)
        scales = self._scales(name, state, -(-size // block)).repeat_interleave(block // width)
        # For sharded training the bytes may be stored as another type.
        pairs = self.tensors.read(name).flatten().view(torch.uint8)
        if len(pairs) != size // 2:
            self.tensors.fail(name, f"has {len(pairs)} bytes, but the config calls for {size // 2}")
        codes = torch.stack([pairs >> 4, pairs & 15], 1).view(outputs, inputs)
        return in_blocks("nf4", codes, scales[: size // width].view(outputs, -1), width)

    def _state(self, layer: str) -> dict[str, Any]:
        """A tensor holds it as JSON."""
        text = self.tensors.read(layer + _STATE, None, [torch.uint8]).numpy().tobytes()
        try:
            state = dict(json.loads(text))
            blocks = state["blocksize"], state.get("nested_blocksize", 16)
            is_valid = all(isinstance(n, int) and n > 0 for n in (*state["shape"], *blocks))
            state["nested_offset"] = float(state.get("nested_offset", 0))
        except (ValueError, TypeError, KeyError):
            is_valid = False
        if not is_valid or blocks[0] % 16 or blocks[0] > 4096:
            self.tensors.fail(layer + _STATE, f"does not describe a weight: {text[:200]!r}")
        return state

    def _scales(self, name: str, state: dict[str, Any], count: int) -> Tensor:
        if (block := state.get("nested_blocksize")) is None:
            return self.tensors.read(f"{name}.absmax", [count], _FLOAT32)
        codes = self.tensors.read(f"{name}.absmax", [count], [torch.uint8])
        levels = self.tensors.read(f"{name}.nested_quant_map", [256], _FLOAT32)
        scales = self.tensors.read(f"{name}.nested_absmax", [-(-count // block)], _FLOAT32)
        result: Tensor = levels[codes.int()] * scales[torch.arange(count) // block]
        return result + float(state["nested_offset"])
