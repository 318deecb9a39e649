"""The layers of a `KVCache`.

A layer is closed while its tokens are in the pages. Touching its tensors opens it: it takes a float
copy, and from then on is transformers' own layer in all respects, until its cache closes it again.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .page_store import PageStore, needs_gradient
from .transformers_internals import FullLayer, SlidingLayer


class PagedLayer(FullLayer):  # type: ignore[misc]
    keys: Any
    values: Any

    _STATE: ClassVar[tuple[str, ...]] = ("keys", "values", "dtype", "device", "is_initialized")
    """What only an open layer has. Older releases of Dynamo would skip a property's setter."""

    def __init__(self, plain: Any, store: PageStore, index: int) -> None:
        """Takes the settings of `plain`, an empty layer of transformers."""
        self.__dict__.update(vars(plain), _store=store, _index=index)
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name not in self._STATE or self.is_open:
            raise AttributeError(name)
        if name == "is_initialized":
            return self.get_seq_length() > 0
        self.open()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._STATE:
            self.open()
        super().__setattr__(name, value)

    def close(self) -> None:
        for name in self._STATE:
            self.__dict__.pop(name, None)
        self.is_open = False

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self._hold(*self._store.read(self._index))

    def _hold(self, keys: Tensor | None, values: Tensor | None) -> None:
        if keys is None or values is None:
            self.keys, self.values, self.is_initialized = keys, values, False
        else:
            self.lazy_initialization(keys, values)
            self.keys, self.values = self._kept(keys), self._kept(values)

    def _kept(self, states: Tensor) -> Tensor:
        """The tokens that transformers' layer would still have."""
        return states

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
            for held, states in zip((self.keys, self.values), stored, strict=True)
        )

    def __copy__(self) -> "PagedLayer":
        """An open layer, since the pages go on changing."""
        self.open()
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin


class PagedSlidingLayer(PagedLayer, SlidingLayer):  # type: ignore[misc]
    _STATE = (*PagedLayer._STATE, "cumulative_length")

    def _hold(self, keys: Tensor | None, values: Tensor | None) -> None:
        super()._hold(keys, values)
        self.cumulative_length = 0 if keys is None else keys.shape[2]

    def _kept(self, states: Tensor) -> Tensor:
        return states if self.record_past else states[:, :, 1 - self.sliding_window :]


PAGED_TYPES = {SlidingLayer: PagedSlidingLayer, FullLayer: PagedLayer}
"""By the type of transformers' layer. Its other layers hold more than keys and values."""
