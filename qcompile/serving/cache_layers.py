"""The layers of a `KVCache`.

A layer is closed while its tokens are in the pages. Touching its tensors opens it: it takes a float
copy, and from then on is transformers' own layer in all respects, until its cache closes it again.
"""

from typing import Any

import torch
from torch import Tensor

from .page_store import PageStore, needs_gradient
from .transformers_internals import FullLayer, SlidingLayer


def _opens(name: str) -> Any:
    """An attribute that only an open layer has."""
    slot = f"_{name}"

    def get(layer: "PagedLayer") -> Any:
        layer.open()
        return getattr(layer, slot)

    def set(layer: "PagedLayer", value: Any) -> None:
        layer.open()
        setattr(layer, slot, value)

    return property(get, set)


class PagedLayer(FullLayer):  # type: ignore[misc]
    keys, values = _opens("keys"), _opens("values")
    dtype, device = _opens("dtype"), _opens("device")

    def __init__(self, plain: Any, store: PageStore, index: int) -> None:
        """Takes the settings of `plain`, an empty layer of transformers."""
        self.__dict__.update(vars(plain))
        self._store, self._index = store, index
        self.close()

    def close(self) -> None:
        self.is_open = False
        self._keys: Tensor | None = None
        self._values: Tensor | None = None

    def open(self) -> None:
        if self.is_open:
            return
        self.is_open, self._is_initialized = True, False
        keys, values = self._store.read(self._index)
        self._cumulative_length = 0 if keys is None else keys.shape[2]
        if keys is not None and values is not None:
            self.lazy_initialization(keys, values)
            self._keys, self._values = self._kept(keys), self._kept(values)

    def _kept(self, states: Tensor) -> Tensor:
        """The tokens that transformers' layer would still have."""
        return states

    @property
    def is_initialized(self) -> bool:
        return self._is_initialized if self.is_open else self.get_seq_length() > 0

    @is_initialized.setter
    def is_initialized(self, value: bool) -> None:
        self.open()
        self._is_initialized = value

    def get_seq_length(self) -> int:
        length: int = (
            super().get_seq_length() if self.is_open else self._store.length_of(self._index)
        )
        return length

    def was_only_read(self) -> bool:
        """Whether closing this open layer would lose nothing."""
        if self.get_seq_length() != self._store.length:
            return False
        stored = self._store.read(self._index)
        return stored[0] is None or all(
            isinstance(held, Tensor)
            and (held.dtype, held.device) == (states.dtype, states.device)
            and not needs_gradient([held])
            and torch.equal(held, self._kept(states))
            for held, states in zip((self._keys, self._values), stored, strict=True)
        )

    def __copy__(self) -> "PagedLayer":
        """An open layer, since the pages go on changing."""
        self.open()
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin


class PagedSlidingLayer(PagedLayer, SlidingLayer):  # type: ignore[misc]
    cumulative_length = _opens("cumulative_length")

    def _kept(self, states: Tensor) -> Tensor:
        return states if self.record_past else states[:, :, 1 - self.sliding_window :]


PAGED_TYPES = {SlidingLayer: PagedSlidingLayer, FullLayer: PagedLayer}
"""By the type of transformers' layer. Its other layers hold more than keys and values."""
