"""Where a tensor lies, who holds it, and autograd's modes."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily


def _address_by_storage(tensor: Tensor) -> int:
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return int(start + tensor.storage_offset() * tensor.element_size())


address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_by_storage)
"""Like `data_ptr`, which would count as a write."""

version: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Rises after an in-place operation on a tensor or its views. Inference tensors have none."""

tensor_uses: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]
"""One for Python, and one for each holder in C++, such as an operation that is under way."""


def storage_uses(storages: Iterable[UntypedStorage]) -> Iterator[int]:
    """For each storage, one for Python and one for each tensor on it."""
    return map(torch._C._storage_Use_Count, map(operator.attrgetter("_cdata"), storages))


def unwatched(tensor: Tensor) -> Tensor:
    """A parameter on the same memory, which it does not own. Pointers to it trip no wire."""
    return _borrowed(address(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride())


@functools.lru_cache(4096)
def _borrowed(
    start: int, device: torch.device, dtype: torch.dtype, shape: torch.Size,
    strides: tuple[int, ...],
) -> Tensor:  # fmt: skip
    size = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().size()
    storage = torch._C._construct_storage_from_data_pointer(start, device, size)
    with torch.inference_mode(False):
        borrowed = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
        return torch.nn.Parameter(borrowed, requires_grad=False)


def forget_real_tensors(fakes: Iterable[object]) -> None:
    """Tracing leaves weak references to the weights, which make `swap_tensors` fail."""
    for mode in {fake.fake_mode for fake in fakes if isinstance(fake, FakeTensor)}:
        mode.fake_tensor_converter.meta_converter.describer.lookup_tensor.clear()


def new_fake(like: FakeTensor, shape: Sequence[int], dtype: torch.dtype) -> FakeTensor:
    """As `like.new_empty`, which takes ten times as long."""
    with unset_fake_temporarily():
        plain = torch.empty(shape, dtype=dtype, device="meta")
    return FakeTensor(like.fake_mode, plain, like.fake_device)


def has_forward_gradients() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def will_be_recomputed() -> bool:
    """Whether this is the first pass of reentrant checkpointing.

    That pass runs without gradients, inside an `autograd.Function`, which turns forward mode off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. Unlike `to_local`, it is the same object each time."""
    return getattr(tensor, "_local_tensor", tensor)
