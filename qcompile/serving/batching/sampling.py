"""Chooses each request's token by its own scores and its own random numbers."""

import random

import torch
from torch import Tensor


def best(scores: Tensor) -> list[int]:
    # numpy's is vectorized, and many times as fast as torch's.
    tokens: list[int] = scores.numpy().argmax(-1).tolist()
    return tokens


def drawn(scores: Tensor, seeds: list[str]) -> list[int]:
    """One token for each row, which depends only on that row and its seed."""
    sums = scores.softmax(-1).cumsum(-1)
    if not sums[:, -1].isfinite().all():
        raise RuntimeError("cannot sample, since the scores hold NaN or rule out every token")
    shares = torch.tensor([[1 - random.Random(seed).random()] for seed in seeds])
    return torch.searchsorted(sums, shares * sums[:, -1:])[:, 0].tolist()
