"""A quantized weight as one tensor of bytes, which the CPU kernels of any instruction set read.

Each 16 output channels make a panel of these parts, filled up to a multiple of 64 bytes:

    codes   [words, 16, 4]  A word has 4 bytes of one output channel: 4 consecutive codes or, at 4
                            bits, 8 of them, the first four in the low halves.
    scales  [groups, 16]
    zeros   [groups, 16]    At 4 bits, an even group shares its byte with the next, below it.
    offsets [16]            For INT8 instead of zeros: -128 times each channel's sum, as int32.

FP8 has the codes 0, 2, 1, 3 in a word, so that its even and its odd bytes are each a pair. An
order of channels follows the last panel. The tensor has 16 rows to a panel, so that whole panels
can be sliced as a float weight's rows are.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .format import CODE_DTYPES, INT8, Format, Layout, Quantized
from .rotation import padded_size
from .rounding import quantize

PANEL = 16
DTYPE = torch.int8
"""Models that cast an input to their weight's dtype know to make an exception of this one."""

_FP8_WORD = [0, 2, 1, 3]


def _part_sizes(format: Format, in_features: int) -> list[int]:
    """The bytes to an output channel of the codes, the scales, and the zeros or offsets."""
    groups = format.group_count(in_features)
    zeros = -(-groups * format.bits // 8) if format.has_zeros else 4 * (format == INT8)
    codes = padded_size(in_features) * format.bits // 8
    return [codes, groups * format.scale_dtype.itemsize, zeros]


def _panel_rows(layout: Layout) -> int:
    return -(-layout.out_features // PANEL) * PANEL


def packed_shape(layout: Layout) -> tuple[int, int]:
    width = -(-sum(_part_sizes(layout.format, layout.in_features)) // 4) * 4
    order_rows = -(-4 * layout.in_features // width) if layout.format.ordered else 0
    return _panel_rows(layout) + order_rows, width


def check_packed(packed: Tensor, layout: Layout) -> None:
    if packed.dtype is not DTYPE or packed.shape != packed_shape(layout):
        raise ValueError(
            f"a {layout.out_features} x {layout.in_features} weight in format {layout.format} "
            f"packs to {DTYPE} {list(packed_shape(layout))}, got {packed.dtype} {[*packed.shape]}"
        )


def join_nibbles(values: Tensor, run: int) -> Tensor:
    """Of each two runs along the rows of a matrix, the first goes to the low halves of bytes."""
    pairs = torch.unflatten(F.pad(values, (0, -values.shape[1] % (2 * run))), 1, (-1, 2, run))
    return (pairs[:, :, 0] | pairs[:, :, 1] << 4).flatten(1)


def split_nibbles(values: Tensor, run: int) -> Tensor:
    runs = values.unflatten(1, (-1, run))
    return torch.stack([runs & 15, runs >> 4], 2).flatten(1)


def _interleave(rows: Tensor) -> Tensor:
    """From [channels, items] to [panels, bytes], with each item of 16 channels side by side."""
    panels = torch.unflatten(F.pad(rows, (0, 0, 0, -len(rows) % PANEL)), 0, (-1, PANEL))
    return panels.mT.contiguous().flatten(1).view(torch.uint8)


def _items(part: Tensor, dtype: torch.dtype, rows: Tensor | slice) -> Tensor:
    """Some rows of what `_interleave` was given."""
    panels = torch.unflatten(part.view(dtype), 1, (-1, PANEL)).mT
    if isinstance(rows, slice):
        return panels.flatten(0, 1)[rows].contiguous()
    return panels[rows // PANEL, rows % PANEL].contiguous()


def _parts(packed: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    panels = packed[: _panel_rows(layout)].view(torch.uint8).view(-1, PANEL * packed.shape[1])
    sizes = [PANEL * size for size in _part_sizes(layout.format, layout.in_features)]
    return tuple(panels[:, : sum(sizes)].split(sizes, 1))


def pack(weight: Quantized) -> Tensor:
    format, in_features, codes, scales, zeros, order = weight
    layout = Layout(format, len(codes), in_features)
    packed = codes.new_zeros(packed_shape(layout), dtype=DTYPE)
    words = codes.view(torch.uint8)
    if format.bits == 4:
        assert zeros is not None
        words, zeros = join_nibbles(words, 4), join_nibbles(zeros, 1)
    elif format.codes == "fp8":
        words = words.unflatten(1, (-1, 4))[..., _FP8_WORD].flatten(1)
    last = -128 * codes.sum(1, keepdim=True, dtype=torch.int32) if format == INT8 else zeros
    sources = words.contiguous().view(torch.int32), scales, last
    for part, source in zip(_parts(packed, layout), sources, strict=True):
        if source is not None:
            part.copy_(_interleave(source))
    if order is not None:
        packed[_panel_rows(layout) :].flatten().view(torch.int32)[:in_features] = order
    return packed


def unpack(packed: Tensor, layout: Layout, rows: Tensor | None = None) -> Quantized:
    """The whole weight, or the output channels that `rows` lists."""
    format, out_features, in_features = layout
    chosen = slice(out_features) if rows is None else rows
    words, scales, last = _parts(packed, layout)
    codes = _items(words, torch.int32, chosen).view(torch.uint8)
    zeros = _items(last, torch.uint8, chosen) if format.has_zeros else None
    if format.bits == 4:
        assert zeros is not None
        codes = split_nibbles(codes, 4)
        zeros = split_nibbles(zeros, 1)[:, : format.group_count(in_features)]
    elif format.codes == "fp8":
        codes = codes.unflatten(1, (-1, 4))[..., _FP8_WORD].flatten(1)
    order = None
    if format.ordered:
        order = packed[_panel_rows(layout) :].flatten().view(torch.int32)[:in_features]
    codes, scales = (
        codes.view(CODE_DTYPES[format.codes]),
        _items(scales, format.scale_dtype, chosen),
    )
    return Quantized(format, in_features, codes, scales, zeros, order)


def row_blocks(out_features: int, in_features: int) -> Iterator[slice]:
    """Runs of whole panels whose float32 values stay in the cache."""
    rows = max(2**18 // in_features // PANEL, 1) * PANEL
    return (slice(first, first + rows) for first in range(0, out_features, rows))


def quantize_and_pack(weight: Tensor, format: Format, packed: Tensor | None = None) -> Tensor:
    """`pack(quantize(weight, format))`, without a float32 copy of the whole weight."""
    if packed is None:
        packed = weight.new_empty(packed_shape(Layout(format, *weight.shape)), dtype=DTYPE)
    for rows in row_blocks(*weight.shape):
        packed[rows] = pack(quantize(weight[rows], format))
    return packed
