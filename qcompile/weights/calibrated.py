"""Bits that calibration picked, which stand in for rounding while the weight is unchanged."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..formats import gptq, packing
from ..formats.format import Layout
from ..kernels.interface import Kernel
from ..kernels.quantized import QuantizedKernel
from ..passes.finders.convolutions import by_taps
from ..passes.finders.linears import WeightView
from .watch import content_hash

STALE = (
    "The weights have changed since qcompile.calibrate, so the calibration no longer applies to "
    "them and they are rounded to nearest. Calibrate again."
)
_ATTRIBUTE = "qcompile_calibration"


@dataclass(eq=False)
class Calibration:
    """Kept on the layer, so that copies and pickles of the model have it too."""

    packed: Tensor
    layout: Layout
    content: str
    """The hash of the parameter that was calibrated."""
    is_stale: bool = False

    @staticmethod
    def on(layer: nn.Module) -> "dict[str, Calibration]":
        """By the name of the layer's parameter."""
        return dict(vars(layer).get(_ATTRIBUTE, {}))

    @staticmethod
    def of(layer: nn.Module, name: str = "weight") -> "Calibration | None":
        return Calibration.on(layer).get(name)

    @staticmethod
    def remove(layer: nn.Module) -> None:
        vars(layer).pop(_ATTRIBUTE, None)

    def attach(self, layer: nn.Module, name: str = "weight") -> None:
        vars(layer)[_ATTRIBUTE] = Calibration.on(layer) | {name: self}

    def applies(self, parameter: Tensor) -> bool:
        is_unchanged = content_hash(parameter.detach()) == self.content
        # Bits in other formats come from a checkpoint, and rounding anew is as good.
        self.is_stale = not is_unchanged and gptq.supports(self.layout.format)
        if self.is_stale:
            warnings.warn(STALE, stacklevel=1)
        return is_unchanged

    def packed_for(self, parameter: Tensor, view: WeightView, kernel: Kernel) -> Tensor | None:
        """None unless the kernel wants this format, for the whole or for a run of its rows."""
        format, out_features, in_features = self.layout
        if not isinstance(kernel, QuantizedKernel) or kernel.layout.format != format:
            return None
        if parameter.dim() > 2:
            if self.packed.dim() == 3:
                is_whole = view.shape == (len(self.packed), out_features, in_features)
            else:
                is_whole = view == by_taps(WeightView(parameter.shape, parameter.stride(), 0))
            return (
                self.packed.to(parameter.device) if is_whole and self.applies(parameter) else None
            )
        first, within = divmod(view.offset, view.strides[0])
        if within or view.shape[1] != in_features or not self.applies(parameter):
            return None
        packed = self.packed.to(parameter.device)
        if view.shape[0] != out_features:
            rows = torch.arange(first, first + view.shape[0], device=packed.device)
            packed = packing.pack(packing.unpack(packed, self.layout, rows))
        return packed


def calibrations(weights: Sequence[Tensor], model: nn.Module | None) -> dict[int, Calibration]:
    """By a weight's position."""
    modules = () if model is None else model.modules()
    found = {id(getattr(m, name)): x for m in modules for name, x in Calibration.on(m).items()}
    return {position: found[id(w)] for position, w in enumerate(weights) if id(w) in found}
