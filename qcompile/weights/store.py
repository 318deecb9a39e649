"""One constant per weight and kernel config, shared by every graph."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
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
from .polling import Polled, poll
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
    seen: Hashable = None
    """The watch's generation and the weight's evidence when `content` was last compared."""

    @property
    def nbytes(self) -> int:
        return sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(self.constant))

    def update(self, weight: Polled) -> None:
        if self.seen == (seen := (weight.watch.generation, weight.evidence)):
            return
        # Saving a model trips the wire too, and most updates leave some weights alone.
        if (content := content_hash(self.view.of(weight.alias))) != self.content:
            captured = self.constant if self.kernel.keeps_addresses else None
            weight.watch.note_change()
            self.constant, self.content = None, ""
            self.constant, content = (
                self._calibrated(weight.alias)
                or self._stored(content, weight.alias.device)
                or self._packed(weight.alias)
            )
            if captured is not None:
                with torch.inference_mode():
                    tree_map_only(Tensor, _copier(self.constant), captured)
                self.constant = captured
            self.content = content
        self.seen = seen

    def _calibrated(self, parameter: Tensor) -> tuple[Any, str] | None:
        if self.calibration is None or not isinstance(self.kernel, QuantizedKernel):
            return None
        parameter = _snapshot(parameter)
        if (packed := self.calibration.packed_for(parameter, self.view, self.kernel)) is None:
            return None
        return self.kernel.adopt(packed), content_hash(self.view.of(parameter))

    def _stored(self, content: str, device: torch.device) -> tuple[Any, str] | None:
        if (path := self._path(content)) is None or (stored := disk.read(path)) is None:
            return None
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), stored), content

    def _packed(self, parameter: Tensor) -> tuple[Any, str]:
        weight = _snapshot(self.view.of(parameter))
        constant, content = self._prepare(weight), content_hash(weight)
        # A training loop would fill the disk with weights that are never seen again.
        if self.seen is None and (path := self._path(content)) and disk.write(path, constant):
            return self._stored(content, weight.device) or (constant, content)
        return constant, content

    def _path(self, content: str) -> Path | None:
        return self.cache_dir and disk.entry_path(self.cache_dir, self.kernel.config_hash, content)

    def _prepare(self, weight: Tensor) -> Any:
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            return self.kernel.prepare(weight)


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy with the same strides, so that a constant and its checksum are of the same bytes."""
    if tensor.is_contiguous():
        return tensor.clone()
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _copier(source: Any) -> Callable[[Tensor], Tensor]:
    tensors = (leaf for leaf in tree_leaves(source) if isinstance(leaf, Tensor))
    return lambda target: target.copy_(next(tensors))


def _place(parameter: Tensor) -> tuple[object, ...]:
    return parameter.storage_offset(), parameter.dtype


def fold(
    weight: Polled,
    view: WeightView,
    kernel: Kernel,
    cache_dir: Path | None,
    calibration: Calibration | None,
) -> Folded:
    """The constant for a view of a parameter, up to date. The caller holds LOCK."""
    key = _place(weight.alias), view, kernel.config_hash, calibration
    new = Folded(kernel, view, cache_dir, calibration)
    folded: Folded = weight.watch.constants.setdefault(key, new)
    folded.update(weight)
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
    """Folds again now whatever has changed, even through a raw pointer."""
    with LOCK:
        tensors = list({id(x): x for _, x in model_tensors(model) if Watch.find(x)}.values())
        weights = poll(tensors, [x.data for x in tensors], range(len(tensors))).values()
        for watch in {weight.watch for weight in weights}:
            watch.invalidate()
        for weight in weights:
            for (place, *_), folded in list(weight.watch.constants.items()):
                if place == _place(weight.alias):
                    folded.update(weight)


def discard(model: Any) -> None:
    """Frees a model's constants and watches. A graph that runs it again folds them again."""
    with LOCK:
        for _, tensor in model_tensors(model):
            if (watch := Watch.find(tensor)) is not None:
                watch.remove(tensor.untyped_storage())
