"""Chooses the kernels of one of vLLM's layers, and packs its weights each time they arrive."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.logger import init_logger

from ...checkpoints import gathering
from ...config import Config
from ...formats.format import Format, Quantized
from ...kernels import cpu, registry
from ...kernels.cpu.linear import NativeLinear
from ...kernels.interface import Device, refuse_to_quantize
from ...kernels.selection import format_for, select
from ...passes.graph.sites import LinearSite

if TYPE_CHECKING:
    from ...checkpoints.as_floats import SavedModel

KERNELS = [kernel for kernel in cpu.KERNELS if isinstance(kernel, NativeLinear)]
"""Their constants are plain tensors of a fixed shape, which vLLM can update in place."""

logger = init_logger("vllm.qcompile")


def describe_device(config: Config) -> Device:
    return registry.describe(torch.device("cpu"), config.isa)


class Packer:
    """The first weights decide the kernels, since vLLM traces a model only once."""

    updates = 0
    """How often any layer of this process has had its weights replaced."""

    def __init__(self, name: str, config: Config, is_saved: bool) -> None:
        self.name, self.config, self._is_saved = name, config, is_saved
        self.kernels: list[NativeLinear] = []
        """One for each weight, or none if the layer stays in float."""
        self.saved: SavedModel | None = None
        """Where the next weights come from."""
        self._has_loaded = self._has_chosen = False

    def for_layer(self, name: str) -> "Packer":
        return Packer(name, self.config, self._is_saved)

    def count_load(self) -> bool:
        """Returns whether it is the first."""
        is_first, self._has_loaded = not self._has_loaded, True
        Packer.updates += not is_first
        return is_first

    def pack(self, weights: Sequence[Tensor], is_output_layer: bool = False) -> list[Tensor]:
        """Takes matrices or stacks of them. Empty if the layer stays in float."""
        found = [self._saved_bits(weight) for weight in weights]
        self.saved = None
        if not self._has_chosen:
            self._has_chosen = True
            sites = [
                LinearSite(w.shape[-1], w.shape[-2], is_output_layer=is_output_layer)
                for w in weights
            ]
            self.kernels = self._choose(sites, [bits[0].format if bits else None for bits in found])
        return list(map(_pack, self.kernels, weights, found))

    def leave_in_float(self, reason: str) -> None:
        self.saved = None
        self._report(f"stays in float: {reason}")

    def _report(self, outcome: str) -> None:
        log = logger.info if self.config.log in ("debug", "info") else logger.debug
        log("qcompile: %s %s", self.name, outcome)

    def _saved_bits(self, weight: Tensor) -> list[Quantized]:
        """Of each matrix, if all have them in one format."""
        found = []
        for matrix in weight if weight.dim() == 3 else [weight]:
            if self.saved is None or (bits := self.saved.bits_of(matrix)) is None:
                return []
            found.append(bits)
        return found if len({bits.format for bits in found}) == 1 else []

    def _choose(self, sites: list[LinearSite], saved: list[Format | None]) -> list[NativeLinear]:
        refusals = list(map(refuse_to_quantize, sites))
        if not all(saved) and self.config.weight_dtype == "float":
            self.leave_in_float("weight_dtype is float")
            return []
        if not any(saved) and all(refusals):
            self.leave_in_float(str(refusals[0]))
            return []
        # Rounding a saved model's values to few bits once more would undo its calibration.
        config = self.config.with_options(weight_dtype="int8") if self._is_saved else self.config
        kernels = []
        for site, format in zip(sites, saved, strict=True):
            format = format or format_for(site, config)
            stored = LinearSite(
                site.in_features, site.out_features, format=str(format), stored=True
            )
            route = select(stored, config, describe_device(config), KERNELS)
            if not isinstance(route.kernel, NativeLinear):
                logger.warning_once("qcompile has no kernel: %s", [*route.rejected.values()][-1])
                return []
            kernels.append(route.kernel)
        self._report(f"runs on {' and '.join(dict.fromkeys(kernel.name for kernel in kernels))}")
        return kernels


def _pack(kernel: NativeLinear, weight: Tensor, saved: list[Quantized]) -> Tensor:
    if saved and saved[0].format == kernel.layout.format:
        return gathering.pack(iter(saved), len(weight) if weight.dim() == 3 else None).packed
    return kernel.round_to_nearest(weight)
