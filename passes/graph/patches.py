"""Convolution and pooling in plain PyTorch, on tensors whose channels are last."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from .sites import Product, Taps


def padded(x: Tensor, taps: Sequence[Taps], value: float = 0.0) -> Tensor:
    ends = [end for along in reversed(taps) for end in (along.before, along.after)]
    return F.pad(x, (0, 0, *ends), value=value) if any(ends) else x


def patches(x: Tensor, taps: Sequence[Taps], padding: float = 0.0) -> Tensor:
    """[batch, *positions, taps, channels]."""
    x = padded(x, taps, padding)
    for dim, along in enumerate(taps, 1):
        x = x.unfold(dim, along.span, along.stride)[..., :: along.dilation]
    return x.flatten(-len(taps)).mT


def convolve(x: Tensor, product: Product, taps: Sequence[Taps], groups: int) -> Tensor:
    """A float weight is as torch holds it. With `multiply`, this is a linear layer on patches."""
    weight, bias, dtype, multiply = product
    if multiply is not None:
        y: Tensor = multiply(patches(x, taps).flatten(-2), weight, bias)
        return y.to(dtype)
    _, strides, dilations, before, after = zip(*taps, strict=True)
    x, padding = (x, before) if before == after else (padded(x, taps), 0)
    operands = (y if y is None else y.to(dtype) for y in (x.movedim(-1, 1), weight, bias))
    function = F.conv1d if len(taps) == 1 else F.conv2d
    return function(*operands, strides, padding, dilations, groups).movedim(1, -1)  # type: ignore[call-overload,no-any-return]


def pool(x: Tensor, taps: Sequence[Taps], kind: str) -> Tensor:
    if kind == "max":
        return patches(x, taps, -math.inf).amax(-2)
    means = patches(x.float(), taps).mean(-2)
    if kind == "mean":
        means = means / patches(means.new_ones(1, *x.shape[1:-1], 1), taps).mean(-2)
    return means.to(x.dtype)
