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


def key_block(head_size: int) -> int:
    """How many channels of a cached int8 key are rotated together.

    Keys have outlier channels, which cost a fixed step much and a floating one nothing.
    """
    return block_size(head_size) if head_size % 16 == 0 else 1


def hadamard(x: Tensor) -> Tensor:
    """Multiplies each block of the last dimension by the Hadamard matrix of ones and minus ones.

    Doing so twice multiplies by the block's size. The additions are in the native kernels' order.
    """
    block, distance = block_size(x.shape[-1]), 1
    # With the block's dimension outermost, each addition runs over long contiguous spans.
    y = torch.unflatten(x, -1, (-1, block)).movedim(-1, 0).contiguous()
    while distance < block:
        low, high = y.unflatten(0, (-1, 2, distance)).unbind(1)
        y = torch.stack([low + high, low - high], 1).flatten(0, 2)
        distance *= 2
    return y.movedim(0, -1).contiguous().flatten(-2)


def pad(x: Tensor) -> Tensor:
    return F.pad(x, (0, padded_size(x.shape[-1]) - x.shape[-1]))


def signs(channels: int, device: torch.device) -> Tensor:
    """The Rudin-Shapiro sequence in each block. Its transform is flat, so a mean spreads too."""
    block = [(-1.0) ** (i & i >> 1).bit_count() for i in range(block_size(channels))]
    return torch.tensor(block, dtype=torch.float32, device=device).repeat(channels // len(block))


def rotate(x: Tensor) -> Tensor:
    """What a linear layer does to both of its operands."""
    x = pad(x.float())
    return hadamard(x * signs(x.shape[-1], x.device))


def matrix(channels: int) -> Tensor:
    """One block's rotation, for a device that multiplies far faster than it shuffles."""
    return rotate(torch.eye(block_size(padded_size(channels))))


def rotate_by(matrix: Tensor, rows: Tensor) -> Tensor:
    padded = pad(rows.float())
    return (padded.reshape(-1, len(matrix)) @ matrix).reshape(padded.shape)


def rotate_back(x: Tensor) -> Tensor:
    """After `rotate`, this gives the padded input times the block's size."""
    return hadamard(x) * signs(x.shape[-1], x.device)
