"""Two 4-bit values to a byte."""

import torch
import torch.nn.functional as F
from torch import Tensor


def join_nibbles(values: Tensor, run: int) -> Tensor:
    """Of each two runs along the rows of a matrix, the first goes to the low halves of bytes."""
    pairs = torch.unflatten(F.pad(values, (0, -values.shape[1] % (2 * run))), 1, (-1, 2, run))
    return (pairs[:, :, 0] | pairs[:, :, 1] << 4).flatten(1)


def split_nibbles(values: Tensor, run: int) -> Tensor:
    runs = values.unflatten(1, (-1, run))
    return torch.stack([runs & 15, runs >> 4], 2).flatten(1)
