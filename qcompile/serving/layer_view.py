"""One layer of a `KVCache`, which looks the same for every layer, so that they share a graph."""

from typing import Any

import torch
from torch import Tensor

from ..torch_internals.dynamo import is_tracing
from .cache import KVCache
from .page_store import PageStore
from .step import Pool, Step


class LayerView(KVCache):
    """A trace may do no more than append to that layer once: all else is a graph break.

    Outside a trace, it is the whole cache.
    """

    layer_idx: int
    _whole: KVCache
    _alone: PageStore
    _step: Step

    def __init__(self, whole: KVCache, step: Step, index: int) -> None:
        alone = object.__new__(PageStore)
        vars(alone).update(vars(whole._store))
        scales = None if step.scales is None else step.scales.narrow(1, index, 1)
        pool = Pool(step.pages.narrow(1, index, 1), scales, step.table)
        alone.step = Step(pool, step.lengths, step.total, step.new)
        vars(self).update(layer_idx=index, _whole=whole, _alone=alone, _step=alone.step)

    @staticmethod
    def of(cache: KVCache, index: int) -> "LayerView | None":
        """None unless a planned step is waiting for this layer."""
        step = cache.step
        if step is None or cache._ends_steps or index in step.written:
            return None
        return LayerView(cache, step, index) if cache._is_closed(index) else None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        is_own = is_tracing() and layer_idx == self.layer_idx
        if is_own and self._alone.takes(key_states, value_states, 0):
            return self._step.update(key_states, value_states, 0)
        return self._for_python().update(key_states, value_states, layer_idx, *args, **kwargs)

    def finish(self, output: Any) -> Any:
        """Tells the cache what the call has written, and takes this view out of its output."""
        if self._step.written and (step := self._whole.step) is not None:
            step.written += (self.layer_idx,)
        if type(output) is not tuple:
            return output
        return tuple(self._whole if x is self else x for x in output)

    def _for_python(self) -> KVCache:
        if is_tracing():
            torch._dynamo.graph_break()
        return self._whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self._for_python(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._for_python(), name, value)
