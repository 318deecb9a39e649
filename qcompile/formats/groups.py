"""Groups of channels that share a scale."""

import torch
import torch.nn.functional as F
from torch import Tensor


def in_groups(x: Tensor, width: int) -> Tensor:
    """Splits the last dimension, filling the last group with zeros."""
    missing = -x.shape[-1] % width
    return torch.unflatten(F.pad(x, (0, missing)) if missing else x, -1, (-1, width))


def step_for(x: Tensor, largest: float = torch.iinfo(torch.int8).max) -> Tensor:
    """The distance between codes for each row. Its floor keeps the reciprocal finite."""
    return (x.abs().amax(-1, keepdim=True) / largest).clamp_min(torch.finfo(torch.float32).tiny)
