"""Linear steps as operators, which Inductor leaves whole and a CUDA graph can capture."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import packing, rotation
from ...formats.conditioning import MOST_DIRECTIONS
from ...formats.format import Layout
from ...formats.table import parse_format
from ...passes.graph.sites import Branch, Norm
from .launching import dense, launch
from .programs import panels, product, tokens

FEW_TOKENS = 16
"""Up to here a product is bound by memory."""


class Panels(NamedTuple):
    """What a program is compiled for. The fields from `panel_bytes` on are `packing.Offsets`."""

    codes: str
    bits: int
    scale_type: Any
    rotated: bool
    ordered: bool
    conditioned: bool
    outputs: int
    channels: int
    depth: int
    """The channels with their padding."""
    block: int
    blocks: int
    group: int
    panel_bytes: int
    scales: int
    zeros: int
    tail: int
    balance: int
    directions: int
    loadings: int
    direction_bytes: int


class Normalization(NamedTuple):
    centered: bool
    epsilon: float
    weight_offset: float


class Tile(NamedTuple):
    outputs: int
    tokens: int
    channels: int
    unrolled: int = 1


@functools.cache
def _describe(format: str, outputs: int, channels: int) -> tuple[Panels, tuple[int, int]]:
    found, depth = parse_format(format), rotation.padded_size(channels)
    layout = Layout(found, outputs, channels)
    # FP8 inputs have a step for every 128 channels, and only a rotation needs whole blocks.
    block = rotation.block_size(depth) if found.rotated else 128
    described = Panels(
        found.code_type.name, found.code_type.bits,
        getattr(tl, str(found.scale_dtype).removeprefix("torch.")),
        found.rotated, found.ordered, found.conditioned, outputs, channels, depth, block,
        triton.cdiv(depth, block), found.group_width(channels), *packing.offsets(layout),
    )  # fmt: skip
    return described, packing.packed_shape(layout)


def _panels(weight: Tensor, format: str, outputs: int, channels: int) -> Panels:
    described, shape = _describe(format, outputs, channels)
    if weight.shape != shape or weight.dtype is not packing.DTYPE or not weight.is_contiguous():
        raise ValueError(f"the weight does not fit {outputs} x {channels} in format {format}")
    return described


def _rounded_like(
    x: Tensor, weights: list[Tensor], format: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    count, channels = x.shape[0], int(x.shape[1])
    described, _ = _describe(format, 1, channels)
    slots = 1 + len(weights) * described.conditioned
    steps = described.blocks if dtype is torch.float8_e4m3fn else 1
    return (
        x.new_empty(slots, count, described.depth, dtype=dtype),
        x.new_empty(slots, count, steps, dtype=torch.float32),
        x.new_empty(slots, count, MOST_DIRECTIONS, dtype=torch.float32),
    )


@torch.library.custom_op("qcompile::triton_round", mutates_args=())
def _round(
    x: Tensor, weights: list[Tensor], format: str, dtype: torch.dtype, outputs: list[int],
    centered: bool | None, epsilon: float, weight_offset: float, norm_weight: Tensor | None,
    norm_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The codes, steps and parts along directions, as `programs.tokens` lays them out."""
    each = tuple(_panels(w, format, n, x.shape[1]) for w, n in zip(weights, outputs, strict=True))
    rounded, rows = _rounded_like(x, weights, format, dtype), triton.next_power_of_2(each[0].blocks)
    tails = tuple(w.view(-1)[own.tail :] for w, own in zip(weights, each, strict=True))
    norm = None if centered is None else Normalization(centered, epsilon, weight_offset)
    launch(
        tokens.round_tokens, (len(x), len(rounded[0])), *dense(x, norm_weight, norm_bias),
        tails, tuple(own.direction_bytes for own in each), *rounded, norm, each[0], rows,
        warps=min(max(rows * each[0].block // 512, 1), 16),
    )  # fmt: skip
    return rounded


_round.register_fake(lambda *arguments: _rounded_like(*arguments[:4]))


def _tile(weight: Panels, count: int, dtype: torch.dtype, has_tensor_cores: bool) -> Tile:
    """Its channels lie within one group and one step of the input."""
    most = math.gcd(weight.depth, weight.group, 128 if dtype is torch.float8_e4m3fn else 256)
    if not has_tensor_cores:
        return Tile(packing.PANEL, 1, most, 256 // most)
    if count <= FEW_TOKENS:
        # Narrow tiles keep every processor reading, and unrolling keeps enough bytes in flight.
        return Tile(32 if weight.outputs > 4096 else 16, FEW_TOKENS, most, 256 // most)
    # Any other product keeps a second tile of sums, which halves the room for tokens.
    is_plain = dtype is torch.int8 and count > 64
    return Tile(128, 128 if is_plain else 64, min(most, 128 // dtype.itemsize))


@torch.library.custom_op("qcompile::triton_multiply", mutates_args=())
def _multiply(
    codes: Tensor, steps: Tensor, along: Tensor, outputs: int, dtype: torch.dtype, channels: int,
    format: str, slot: int, weight: Tensor, bias: Tensor | None, activation: str | None,
    gate: Tensor | None, gate_bias: Tensor | None, residual: Tensor | None, has_tensor_cores: bool,
) -> Tensor:  # fmt: skip
    described, count = _panels(weight, format, outputs, channels), codes.shape[1]
    tile = _tile(described, count, codes.dtype, has_tensor_cores)
    y = codes.new_empty(count, outputs, dtype=dtype)
    launch(
        product.multiply, (triton.cdiv(count, tile.tokens) * triton.cdiv(outputs, tile.outputs),),
        *dense(codes, steps, along, weight, bias, gate, gate_bias, residual), y, count, slot,
        activation, described, tile, warps=8 if count > FEW_TOKENS else 4,
        stages=3 if count > FEW_TOKENS else 4,
    )  # fmt: skip
    return y


@_multiply.register_fake
def _(codes: Tensor, _: Tensor, __: Tensor, outputs: int, dtype: torch.dtype, *___: Any) -> Tensor:
    return codes.new_empty(codes.shape[1], outputs, dtype=dtype)


def _rows_like(
    weight: Tensor, rows: Tensor | None, format: str, outputs: int, channels: int,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return weight.new_empty(*((outputs,) if rows is None else rows.shape), channels, dtype=dtype)


@torch.library.custom_op("qcompile::triton_dequantize", mutates_args=())
def dequantize(
    weight: Tensor, rows: Tensor | None, format: str, outputs: int, channels: int,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """The whole matrix, or the rows that an integer tensor names."""
    y, described = (
        _rows_like(weight, rows, format, outputs, channels, dtype),
        _panels(weight, format, outputs, channels),
    )
    count = triton.cdiv(outputs, packing.PANEL) if rows is None else rows.numel()
    whole_blocks = described._replace(block=rotation.block_size(described.depth))
    launch(panels.dequantize, (count,), weight, *dense(rows), y, whole_blocks, stages=1)
    return y


dequantize.register_fake(_rows_like)


def run_step(
    x: Tensor, norm: Norm | None, branches: Sequence[Branch], sizes: Sequence[int], format: str,
    rounded_to: torch.dtype, has_tensor_cores: bool,
) -> list[Tensor]:  # fmt: skip
    """One program rounds the input for all the branches, and one more computes each of them."""
    weights, outputs, slots = list[Tensor](), list[int](), list[int]()
    for branch, size in zip(branches, sizes, strict=True):
        slots.append(len(weights) + 1)
        for factor in filter(None, (branch.product, branch.gate)):
            weights.append(factor.weight)
            outputs.append(size)
    settings = (
        (None, 0.0, 0.0, None, None)
        if norm is None
        else (norm.centered, norm.epsilon, norm.weight_offset, norm.weight, norm.bias)
    )
    channels = int(x.shape[-1])
    rounded = _round(x.reshape(-1, channels), weights, format, rounded_to, outputs, *settings)
    return [
        _multiply(
            *rounded, size, branch.dtype, channels, format, slot, *branch.product[:2],
            branch.activation, *(branch.gate or (None, None))[:2], branch.residual,
            has_tensor_cores,
        ).view(*x.shape[:-1], size)
        for branch, size, slot in zip(branches, sizes, slots, strict=True)
    ]  # fmt: skip
