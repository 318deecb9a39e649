"""One constant per weight and kernel config, shared by every graph."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..kernels.interface import Kernel
from ..kernels.quantized import QuantizedKernel
from ..passes.finders.linears import WeightView
from ..torch_internals.dynamo import unwrap
from ..torch_internals.tensors import local_shard
from . import disk
from .calibrated import Calibration
from .watch import LOCK, Watch, content_hash


@dataclass
class Folded:
    """A weight's constant. A new one replaces it whole, so calls in flight keep the old."""

    kernel: Kernel
    view: WeightView
    cache_dir: Path | None
    calibration: Calibration | None
    constant: Any = None
    content: str = ""
    generation: int = -1
    users: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    """Whatever holds `constant`, to be told with `release()` before it is replaced."""

    @property
    def nbytes(self) -> int:
        return sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(self.constant))

    def release(self) -> None:
        for user in list(self.users):
            user.release()
        self.constant, self.content = None, ""

    def update(self, parameter: Tensor, watch: Watch) -> None:
        if self.generation == watch.generation:
            return
        weight = self.view.of(parameter)
        # Saving a model clears the mark too, and most updates leave some weights alone.
        if (content := content_hash(weight)) != self.content:
            captured = self.constant if self.kernel.keeps_addresses else None
            self.release()
            kernel, known = self.kernel, self.calibration
            packed = None if known is None else known.packed_for(parameter, self.view, kernel)
            if packed is not None and isinstance(kernel, QuantizedKernel):
                self.constant = kernel.adopt(packed)
            else:
                self.constant = self._fold(weight, content)
            if captured is not None:
                with torch.inference_mode():
                    tree_map_only(Tensor, _copier(self.constant), captured)
                self.constant = captured
            self.content = content
        self.generation = watch.generation

    def _fold(self, weight: Tensor, content: str) -> Any:
        if self.cache_dir is None:
            return self._prepare(weight)
        path = disk.entry_path(self.cache_dir, self.kernel.config_hash, content)
        if (stored := disk.read(path)) is None:
            constant = self._prepare(weight)
            # A training loop would fill the disk with weights that are never seen again.
            stored = disk.read(path) if self.generation < 0 and disk.write(path, constant) else None
            if stored is None:
                return constant
        return tree_map_only(Tensor, lambda tensor: tensor.to(weight.device), stored)

    def _prepare(self, weight: Tensor) -> Any:
        def owned(tensor: Tensor) -> Tensor:
            """A view of the weight would keep it, and so this constant, alive for ever."""
            return (
                tensor.clone() if tensor.untyped_storage() is weight.untyped_storage() else tensor
            )

        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            return tree_map_only(Tensor, owned, self.kernel.prepare(weight))


def _copier(source: Any) -> Callable[[Tensor], Tensor]:
    tensors = (leaf for leaf in tree_leaves(source) if isinstance(leaf, Tensor))
    return lambda target: target.copy_(next(tensors))


def _place(parameter: Tensor) -> tuple[object, ...]:
    return parameter.storage_offset(), parameter.dtype


def fold(
    parameter: Tensor,
    view: WeightView,
    kernel: Kernel,
    cache_dir: Path | None,
    calibration: Calibration | None,
) -> Folded:
    """The constant for a view of a parameter, up to date. The caller holds LOCK."""
    watch = Watch.poll(parameter)
    key = _place(parameter), view, kernel.config_hash, calibration
    folded: Folded = watch.constants.setdefault(key, Folded(kernel, view, cache_dir, calibration))
    folded.update(parameter, watch)
    return folded


def model_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Every name of every parameter and buffer that has storage of its own."""
    model = unwrap(model)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module or its compiled wrapper, got {type(model).__name__}"
        )
    for named in (model.named_parameters, model.named_buffers):
        for name, whole in named(remove_duplicate=False):
            tensor = local_shard(whole)
            if (
                type(tensor.data) is Tensor
                and tensor.layout is torch.strided
                and not torch.nn.parameter.is_lazy(tensor)
            ):
                yield name, tensor


def refresh(model: Any) -> None:
    """Folds again now whatever has changed, even through memory that torch does not know of."""
    with LOCK:
        watched = [
            (tensor, watch) for _, tensor in model_tensors(model) if (watch := Watch.find(tensor))
        ]
        for watch in {watch for _, watch in watched}:
            watch.invalidate()
        for tensor, watch in watched:
            for (place, *_), folded in list(watch.constants.items()):
                if place == _place(tensor):
                    folded.update(tensor, Watch.poll(tensor))


def discard(model: Any) -> None:
    """Frees a model's constants. A graph that runs it again folds them again."""
    with LOCK:
        for _, tensor in model_tensors(model):
            if (watch := Watch.find(tensor)) is not None:
                while watch.constants:
                    watch.constants.popitem()[1].release()
