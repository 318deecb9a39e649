"""Where a tensor lies, whether it was written, and autograd's modes."""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage


def _address_by_storage(tensor: Tensor) -> int:
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return int(start + tensor.storage_offset() * tensor.element_size())


address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_by_storage)
"""Like `data_ptr`, which would count as a write."""

is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether nothing has asked for write access to a tensor's storage since `mark`."""


def mark(tensor: Tensor) -> bool:
    """Makes the storage copy-on-write, if it can be. With no clone left, no write copies."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def move_to_own_memory(tensor: Tensor) -> None:
    """Gives the storage ordinary memory with the same bytes. Its tensors still alias."""
    storage = tensor.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_"):
        owned = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).clone()
        storage._swap_data_ptr_(owned.untyped_storage())
    else:
        tensor.data = tensor.data.clone()


def unmark(storage: UntypedStorage) -> None:
    storage.data_ptr()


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
