"""How a device tells where a weight lies, and whether it may have been written since a mark."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import tensors


class Marks(NamedTuple):
    address: Callable[[Tensor], int]
    mark: Callable[[Tensor], bool]
    is_marked: Callable[[Tensor], bool]


def _xla_stamp(tensor: Tensor) -> tuple[Any, ...]:
    """An operation gives an XLA tensor a new id, and a copy from the host a new buffer."""
    xla = sys.modules["torch_xla"]._XLAC
    (is_pending,) = xla._check_tensor_need_materialization([tensor])
    return xla._xla_get_tensor_id(tensor), None if is_pending else xla._get_tensors_handle([tensor])


def _xla_mark(tensor: Tensor) -> bool:
    sys.modules["torch_xla"]._XLAC._xla_sync_multi([tensor], [], wait=True)
    # The clone shares the buffer, so that no later one can get its handle.
    vars(tensor.untyped_storage())["qcompile_mark"] = _xla_stamp(tensor), tensor.detach().clone()
    return True


def _is_xla_marked(tensor: Tensor) -> bool:
    stamp, _ = getattr(tensor.untyped_storage(), "qcompile_mark", (None, None))
    return stamp == _xla_stamp(tensor)


_COPY_ON_WRITE = Marks(tensors.address, tensors.mark, tensors.is_marked)
_XLA = Marks(lambda tensor: id(tensor.untyped_storage()), _xla_mark, _is_xla_marked)


def marks_for(device: torch.device) -> Marks:
    return _XLA if device.type == "xla" else _COPY_ON_WRITE
