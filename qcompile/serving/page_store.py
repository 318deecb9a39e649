"""The pages behind a `KVCache`: reserving them, growing, and forking sequences."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import DEVICE_TYPES, Config
from ..formats.pages import DTYPES
from ..kernels.interface import FLOATS
from ..messages import format_bytes
from ..torch_internals.dynamo import on_examples
from .step import Pool, Step

PAGE_SIZE = 64
"""Beam search copies a sequence's last page on each step, and attention seeks once per page."""

_LEAST_CPU_ROOM = 32768
"""Rotary models run past their stated length, and on the CPU unused pages cost nothing."""


class Geometry(NamedTuple):
    """What the keys and values of every layer have in common."""

    batch: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


def geometry_of(states: list[Any]) -> Geometry | None:
    """None unless the same pages can hold all these keys and values."""
    first = states[0]
    for x in states:
        if not isinstance(x, Tensor) or x.dim() != 4 or x.dtype not in FLOATS:
            return None
        if x.shape[:2] != first.shape[:2] or x.shape[3] != first.shape[3]:
            return None
        if x.device != first.device:
            return None
    dtype = first.dtype if all(x.dtype == first.dtype for x in states) else torch.float32
    return Geometry(first.shape[0], first.shape[1], first.shape[3], dtype, first.device)


def needs_gradient(states: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in states)


@on_examples
def _fit(
    keys: Tensor, values: Tensor, pages: Tensor, table: Tensor, new: int, dtype: torch.dtype
) -> bool:
    shape = table.shape[0], pages.shape[3], new, pages.shape[5]
    dtypes = FLOATS if dtype == torch.float32 else (dtype,)
    return not needs_gradient([keys, values]) and all(
        x.shape == shape and x.dtype in dtypes and x.device == pages.device for x in (keys, values)
    )


def page_dtype(kv_cache_dtype: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if kv_cache_dtype != "auto" and device.type not in ("cpu", "cuda", "xla", "xpu"):
        raise ValueError(f'{device.type} cannot hold kv_cache_dtype="{kv_cache_dtype}"; use auto')
    # XLA cannot read FP8 as bytes, which large keys need, and it widens either type to attend.
    if kv_cache_dtype != "auto" and device.type == "xla":
        return torch.int8
    return DTYPES.get(kv_cache_dtype, dtype)


def warn_of_reserve(tokens: int, size: int) -> None:
    warnings.warn(
        f"max_model_len is not set, so the cache is reserved for the model's own limit of {tokens} "
        f"tokens, which takes {format_bytes(size)}",
        stacklevel=1,
    )


class PageStore:
    """Sequences of one length. A step adds the same number of tokens to each, in every layer."""

    def __init__(
        self, layers: int, options: Config, model_length: int | None, expected_length: int | None
    ) -> None:
        self.layers = layers
        # Resolved here, since older releases of Dynamo cannot trace that.
        self._by_device = {device: options.for_device(device) for device in DEVICE_TYPES}
        self._options = options
        self._model_length = model_length or _LEAST_CPU_ROOM
        self._expected_length = expected_length
        self.clear()

    def clear(self) -> None:
        self.pool: Pool | None = None
        self.step: Step | None = None
        self.length = 0
        self.dtype = torch.float32
        """That of the keys and values, before any rounding to 8 bits."""

    def options_on(self, device: torch.device) -> Config:
        return self._by_device.get(device.type, self._options)

    def begin(self, new: int, geometry: Geometry) -> Step:
        """Makes room for a step. Only the first takes more than its batch from `geometry`."""
        total, limit = self.length + new, self.options_on(geometry.device).max_model_len
        if limit is not None and total > limit:
            raise ValueError(f"{total} tokens are over the cache's max_model_len of {limit}")
        if self.pool is None:
            self.pool, self.dtype = self._reserve(total, geometry), geometry.dtype
        batch, width = self.pool.table.shape
        if geometry.batch != batch:
            raise ValueError(f"the cache holds {batch} sequences, got {geometry.batch}")
        if total > width * PAGE_SIZE:
            self.pool = _widened(self.pool, max(2 * width, _pages_for(total)))
        lengths = torch.full((batch,), total, dtype=torch.int32, device=self.pool.table.device)
        self.step = Step(self.pool, lengths, total, new)
        return self.step

    def takes(self, keys: Tensor, values: Tensor, layer: int) -> bool:
        """Whether the step under way has a place for these, in which they would lose nothing."""
        step = self.step
        if step is None or layer in step.written:
            return False
        return _fit(keys, values, step.pages, step.table, step.new, self.dtype)

    @property
    def capacity(self) -> int:
        """The most tokens that a sequence can have without new pages."""
        if self.pool is None:
            return 0
        room = self.pool.table.shape[1] * PAGE_SIZE
        return min(room, self.options_on(self.pool.table.device).max_model_len or room)

    def commit(self, total: int) -> None:
        self.length, self.step = total, None

    def length_of(self, layer: int) -> int:
        return self.length if self.step is None else self.step.get_seq_length(layer)

    def read(self, layer: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """A float copy of one layer's keys and values."""
        step = self.step
        length = step.total if step is not None and layer in step.written else self.length
        if self.pool is None or length == 0:
            return None, None
        lengths = self.pool.table.new_full(self.pool.table.shape[:1], length)
        keys, values = torch.ops.qcompile.cache_read(*self.pool, lengths, layer, length, self.dtype)
        return keys, values

    def _reserve(self, needed: int, geometry: Geometry) -> Pool:
        options, room = self.options_on(geometry.device), self._model_length
        if options.max_model_len is not None:
            return self._new_pool(options.max_model_len, geometry)
        if geometry.device.type == "cpu":
            room = max(room, _LEAST_CPU_ROOM)
        room = max(min(room, self._expected_length or room), needed)
        try:
            pool = self._new_pool(room, geometry)
        except (MemoryError, torch.OutOfMemoryError):
            return self._new_pool(needed, geometry)
        if geometry.device.type != "cpu" and self._expected_length is None:
            warn_of_reserve(room, pool.pages.numel() * pool.pages.dtype.itemsize)
        return pool

    def _new_pool(self, room: int, geometry: Geometry) -> Pool:
        batch, heads, size, dtype, device = geometry
        # Dynamo would compile anew for a table that is one page wide.
        width = max(_pages_for(room), 2)
        shape = [batch * width, self.layers, 2, heads, PAGE_SIZE, size]
        dtype = page_dtype(self.options_on(device).kv_cache_dtype, dtype, device)
        pages, scales = torch.ops.qcompile.reserve(shape, dtype, device), None
        if dtype.itemsize == 1:
            scales = torch.ops.qcompile.reserve(shape[:-1], torch.float32, device)
        return Pool(pages, scales, _table(0, batch, width, device))

    @torch.inference_mode()
    def select(self, rows: Any) -> None:
        """Keeps the sequences that `rows` indexes. Forks share full pages, which never change."""
        if self.pool is None:
            return
        pages, scales, table = self.pool
        full, width = self.length // PAGE_SIZE, table.shape[1]
        table = table[rows.to(table.device) if isinstance(rows, Tensor) else rows].clone()
        if (count := table.numel()) > len(pages):
            pages, scales = _moved(self.pool, int(table[:, : full + 1].max()) + 1, count)
        free = torch.ones(len(pages), dtype=torch.bool, device=table.device)
        free[table[:, :full]] = False
        fresh = free.nonzero()[: len(table) * (width - full)].view(width - full, len(table)).T
        if partial := self.length % PAGE_SIZE:
            # Older releases of torch cannot index float8.
            for tensor in (pages,) if scales is None else (pages.view(torch.int8), scales):
                tensor[fresh[:, 0], :, :, :, :partial] = tensor[table[:, full], :, :, :, :partial]
        table[:, full:] = fresh
        self.pool = Pool(pages, scales, table)

    def shorten(self, tokens: int) -> None:
        full, self.length = self.length // PAGE_SIZE, max(self.length - tokens, 0)
        if self.length == 0:
            self.clear()
        elif self.length // PAGE_SIZE < full:
            # A page that is no longer full may be shared.
            self.select(slice(None))

    @property
    def nbytes(self) -> int:
        """The size of the pages in use, with their scales."""
        if self.pool is None:
            return 0
        page = sum(tensor[0].nbytes for tensor in self.pool[:2] if tensor is not None)
        return page * len(self._pages_in_use(self.pool))

    def _pages_in_use(self, pool: Pool) -> list[int]:
        used: list[int] = pool.table[:, : _pages_for(self.length)].unique().tolist()
        return used

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle takes only the pages in use."""
        state = vars(self) | {"step": None}
        if self.pool is not None:
            used = max(self._pages_in_use(self.pool), default=-1) + 1
            kept = [x if x is None else x[:used].clone().view(torch.uint8) for x in self.pool[:2]]
            state["pool"] = *kept, self.pool.table, self.pool.pages.dtype, len(self.pool.pages)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["pool"] is not None:
            pages, scales, table, dtype, count = state["pool"]
            scales = scales if scales is None else scales.view(torch.float32)
            kept = Pool(pages.view(dtype), scales, table)
            self.pool = Pool(*_moved(kept, len(pages), count), table)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _table(first: int, batch: int, width: int, device: torch.device) -> Tensor:
    """Sequences take turns, so that the pages in use are the first ones."""
    numbers = torch.arange(first, first + batch * width, dtype=torch.int32, device=device)
    return numbers.view(width, batch).T.clone(memory_format=torch.contiguous_format)


def _moved(pool: Pool, used: int, count: int) -> tuple[Tensor, Tensor | None]:
    """Room for `count` pages and their scales, holding a copy of the first `used`."""

    def move(tensor: Tensor) -> Tensor:
        shape = [count, *tensor.shape[1:]]
        moved: Tensor = torch.ops.qcompile.reserve(shape, tensor.dtype, tensor.device)
        moved[:used] = tensor[:used]
        return moved

    return move(pool.pages), None if pool.scales is None else move(pool.scales)


def _widened(pool: Pool, width: int) -> Pool:
    """The same sequences, with room for `width` pages each."""
    batch, count = pool.table.shape[0], pool.pages.shape[0]
    added = _table(count, batch, width - pool.table.shape[1], pool.table.device)
    return Pool(*_moved(pool, count, count + added.numel()), torch.cat([pool.table, added], 1))
