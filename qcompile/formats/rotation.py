"""The Hadamard rotation that spreads outliers over a block of channels before rounding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def padded_size(channels: int) -> int:
    """Blocks smaller than 32 would spread too little, so zeros fill up to a multiple of it."""
    return -(-channels // 32) * 32


def block_size(channels: int) -> int:
    return math.gcd(channels, 128)


def hadamard(x: Tensor) -> Tensor:
    """Multiplies each block of the last dimension by the Hadamard matrix of ones and minus ones.

    Doing so twice multiplies by the block's size. The additions are in the native kernels' order.
    """
    shape, distance = x.shape, 1
    while distance < block_size(shape[-1]):
        low, high = x.unflatten(-1, (shape[-1] // (2 * distance), 2, distance)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
        distance *= 2
    return x


def rotate(x: Tensor) -> Tensor:
    return hadamard(F.pad(x.float(), (0, padded_size(x.shape[-1]) - x.shape[-1])))
