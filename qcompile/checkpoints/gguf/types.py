"""ggml's types of block. Each function takes bytes of [rows, blocks, bytes of a block]."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...formats.format import Quantized
from ..reader import POWERS_OF_TWO, in_blocks, unrotated


def _halves(part: Tensor) -> Tensor:
    """[rows, blocks] from two bytes of each block."""
    return part.contiguous().view(torch.float16).squeeze(-1)


def _fields(part: Tensor, run: int, bits: int) -> Tensor:
    """Each run of bytes holds runs of values, the first in its lowest bits. Gives whole rows."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    values: Tensor = torch.unflatten(part, -1, (-1, 1, run)) >> shifts & 2**bits - 1
    return values.flatten(1)


def _symmetric(code_name: str, codes: Tensor, scales: Tensor, zero: int) -> Quantized:
    return unrotated(code_name, codes, scales, torch.full_like(scales, zero, dtype=torch.uint8), 32)


def _q8_0(blocks: Tensor) -> Quantized:
    scales, codes = blocks.split([2, 32], -1)
    return _symmetric("uint8", (codes ^ 128).flatten(1), _halves(scales), 128)


def _q4_0(blocks: Tensor) -> Quantized:
    scales, codes = blocks.split([2, 16], -1)
    return _symmetric("uint4", _fields(codes, 16, 4), _halves(scales), 8)


def _q4_1(blocks: Tensor) -> Quantized:
    scales, lowest, codes = blocks.split([2, 2, 16], -1)
    return in_blocks(
        "uint4_min", _fields(codes, 16, 4), _halves(scales), 32, None, -_halves(lowest)
    )


def _q5_0(blocks: Tensor) -> Quantized:
    scales, high, low = blocks.split([2, 4, 16], -1)
    return in_blocks("uint5", _fields(low, 16, 4) | _fields(high, 1, 1) << 4, _halves(scales), 32)


def _q5_1(blocks: Tensor) -> Quantized:
    scales, lowest, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = _fields(low, 16, 4) | _fields(high, 1, 1) << 4
    return in_blocks("uint5_min", codes, _halves(scales), 32, None, -_halves(lowest))


def _with_minimums(code_name: str, head: Tensor, codes: Tensor) -> Quantized:
    """A head has two factors, then 8 scales and 8 minimums of 6 bits.

    The first four of each have a byte, whose spare bits top up the nibbles of the last four.
    """
    factors, scales, minimums, nibbles = head.split(4, -1)
    scales, minimums = (
        torch.cat([first & 63, low | first >> 6 << 4], -1).flatten(1).half()
        for first, low in ((scales, nibbles & 15), (minimums, nibbles >> 4))
    )
    factors = factors.contiguous().view(torch.float16).flatten(1)
    return in_blocks(code_name, codes, scales, 32, factors, minimums)


def _q4_k(blocks: Tensor) -> Quantized:
    head, codes = blocks.split([16, 128], -1)
    return _with_minimums("uint4_min", head, _fields(codes, 32, 4))


def _q5_k(blocks: Tensor) -> Quantized:
    head, high, low = blocks.split([16, 32, 128], -1)
    return _with_minimums("uint5_min", head, _fields(low, 32, 4) | _fields(high, 32, 1) << 4)


def _q6_k(blocks: Tensor) -> Quantized:
    low, high, scales, factors = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, 64, 4) | _fields(high, 32, 2) << 4
    return in_blocks(
        "uint6", codes, scales.view(torch.int8).flatten(1).half(), 16, _halves(factors)
    )


def _mxfp4(blocks: Tensor) -> Quantized:
    exponents, codes = blocks.split([1, 16], -1)
    return in_blocks("fp4", _fields(codes, 16, 4), POWERS_OF_TWO[exponents.flatten(1).int()], 32)


QUANTIZED: dict[str, Callable[[Tensor], Quantized]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
