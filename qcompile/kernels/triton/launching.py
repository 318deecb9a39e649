"""The programs as operators, which Inductor leaves whole and a CUDA graph can capture."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
from torch import Tensor

from ...formats import rotation
from ...formats.conditioning import MOST_DIRECTIONS
from ...formats.table import parse_format
from . import programs

_LEFT_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "float16": torch.float16}
_EXPONENT_BITS = {torch.int8: 0, torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


def launch(program: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    if math.prod(grid):
        with torch.cuda.device_of(arguments[0]):
            program[grid](*arguments, **settings)


_winners: dict[Hashable, int] = {}


def faster(size: Hashable, *ways: Callable[[], None]) -> Callable[[], None]:
    """Times the ways once for each size. Nothing can be timed while a CUDA graph is captured."""
    if (
        size not in _winners
        and torch.cuda.is_available()
        and not torch.cuda.is_current_stream_capturing()
    ):
        times = [triton.testing.do_bench(way, warmup=2, rep=10) for way in ways]
        _winners[size] = times.index(min(times))
    return ways[_winners.get(size, 0)]


@torch.library.custom_op("qcompile::triton_linear", mutates_args=())
def linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, parts: Tensor | None,
    vectors: Tensor | None, loadings: Tensor | None, bias: Tensor | None, format: str, rounds: bool,
) -> Tensor:  # fmt: skip
    described, (tokens, channels), outputs = parse_format(format), x.shape, len(codes)
    depth, group = rotation.padded_size(channels), described.group_width(channels)
    groups, width = described.group_count(channels), depth * described.code_type.bits // 8
    sizes = [None if x is None else x.shape for x in (scales, zeros, parts, vectors, loadings)]
    room = (1,), (1 + MOST_DIRECTIONS, depth), (MOST_DIRECTIONS, outputs)
    expected = [(groups, outputs), (groups, outputs) if described.code_type.has_zeros else None]
    fits = sizes == [*expected, *(room if described.conditioned else [None] * 3)]
    if not fits or codes.shape[1:] != (width,) or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"the weight does not fit {channels} channels in format {format}")

    kind = described.code_type.name if rounds else "float16"
    block = rotation.block_size(depth) if described.rotated else 128
    left = x.new_empty(tokens, depth, dtype=_LEFT_DTYPES[kind])
    steps = x.new_empty(
        tokens, triton.cdiv(depth, 128) if kind == "fp8" else 1, dtype=torch.float32
    )
    along = None if parts is None else steps.new_empty(tokens, MOST_DIRECTIONS)
    vectors, loadings = (x if x is None else x.contiguous() for x in (vectors, loadings))
    rows = triton.next_power_of_2(triton.cdiv(depth, block))
    launch(
        programs.round_tokens, (tokens,), x.contiguous(), left, steps, parts, vectors, along,
        channels, depth, rows, block, described.rotated, kind,
        num_warps=min(max(rows * block // 1024, 1), 16),
    )  # fmt: skip

    # Few tokens are bound by memory, and need many narrow tiles to keep every processor reading.
    m, n = (16, 32) if tokens <= 16 else (64, 128) if kind != "int8" or tokens <= 64 else (128, 128)
    k = 128 if groups == 1 else math.gcd(group, 128)
    y = x.new_empty(tokens, outputs)
    weight = [None if part is None else part.contiguous() for part in (codes, scales, zeros, bias)]

    def in_triton() -> None:
        launch(
            programs.multiply, (triton.cdiv(tokens, m) * triton.cdiv(outputs, n),),
            left, steps, *weight, parts, along, loadings, y, tokens, outputs, depth, group,
            described.code_type.name, kind, m, n, k,
            num_warps=8 if m == 128 else 4, num_stages=3 if kind != "float16" or m == 16 else 2,
        )  # fmt: skip

    def in_cublas() -> None:
        sums, grid = torch._int_mm(left, codes.T), (tokens, triton.cdiv(outputs, 1024))
        launch(
            programs.scale_sums,
            grid,
            sums,
            steps,
            weight[1],
            weight[3],
            parts,
            along,
            loadings,
            y,
            outputs,
            1024,
        )

    # The sums are exact, so both give the same result. The sizes are those that cuBLAS takes.
    has_choice = kind == "int8" and tokens > 16 and outputs % 8 == 0 and codes.is_contiguous()
    size = x.device, tokens.bit_length(), depth, outputs
    (faster(size, in_triton, in_cublas) if has_choice else in_triton)()
    return y


@linear.register_fake
def _(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


@torch.library.custom_op("qcompile::triton_paged_attention", mutates_args=())
def paged_attention(
    query: Tensor, pages: Tensor, scales: Tensor, table: Tensor, lengths: Tensor, layer: int,
    length: int, scale: float, soft_cap: float, bias: Tensor | None, keep: Tensor | None,
    fill: float, causal: bool, from_end: bool, nan_if_empty: bool,
) -> Tensor:  # fmt: skip
    """`query` and the result are [batch, tokens, heads, size]."""
    batch, tokens, heads, size = query.shape
    key_heads, page_size = pages.shape[3:5]
    y = query.new_empty(query.shape)
    masks = [x if x is None else x.expand(batch, heads, tokens, length) for x in (bias, keep)]
    launch(
        programs.attend, (batch * key_heads, triton.cdiv(tokens * heads // key_heads, 16)),
        query.contiguous(), pages[:, layer].view(torch.int8), scales[:, layer], table.contiguous(),
        lengths.contiguous(), *masks, y, pages.stride(0), scales.stride(0), len(pages),
        table.shape[1], *((0,) * 4 if x is None else x.stride() for x in masks), tokens, length,
        scale, soft_cap, fill, key_heads, heads // key_heads, size,
        max(triton.next_power_of_2(size), 16), rotation.key_block(size), page_size,
        _EXPONENT_BITS[pages.dtype], causal, from_end, nan_if_empty, 16, 32,
    )  # fmt: skip
    return y


@paged_attention.register_fake
def _(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)
