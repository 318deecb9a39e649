"""A quantized weight as one tensor of bytes, which every CPU and GPU kernel reads in place.

Each 16 output channels make a panel of these parts, filled up to a multiple of 64 bytes:

    codes   [words, 16, 4]  A word has 4 bytes of one output channel: 4 consecutive codes or, at 4
                            bits, 8 of them, the first four in the low halves.
    scales  [groups, 16]
    trailer [..., 16]       `CodeType.trailer`. Zero points are [groups, 16], and at 4 bits an even
                            group shares its byte with the next, below it.
    extras  [..., 16]       Any minimums, then any factors: `Format.extra_parts`.

`CodeType.to_words` may order a word's codes otherwise. The tensor has 16 rows to a panel. An order
of channels follows the last panel, or in a conditioned format these parts, with inputs padded as
the codes are and outputs to whole panels:

    header     64 bytes           An int32: 0 if nothing follows, else 1 plus the directions' count.
    balance    bfloat16 [inputs]
    direction  bfloat16 [inputs]  Each direction is followed by its loadings.
    loadings   float32 [outputs]

A weight that a model holds has room for the most directions, so its shape follows from its layout.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .conditioning import MOST_DIRECTIONS, Conditioning, row_blocks
from .format import Format, Layout, Quantized
from .rotation import padded_size
from .rounding import conditioning_for
from .rows import select

PANEL = 16
DTYPE = torch.int8
"""Models that cast an input to their weight's dtype know to make an exception of this one."""

_HEADER = 64


def _part_sizes(format: Format, in_features: int) -> list[int]:
    """The bytes to an output channel of the codes, the scales, the trailer and the extras."""
    code_type, groups = format.code_type, format.group_count(in_features)
    codes = padded_size(in_features) * code_type.bits // 8
    extras = [dtype.itemsize * width for dtype, width in format.extra_parts(in_features).values()]
    return [codes, groups * format.scale_dtype.itemsize, code_type.trailer_size(groups), *extras]


def _panel_rows(layout: Layout) -> int:
    return -(-layout.out_features // PANEL) * PANEL


def part_count(conditioning: Conditioning | None) -> int:
    """What the header says."""
    return 0 if conditioning is None else 1 + len(conditioning.directions)


def _conditioning_sizes(layout: Layout, parts: int) -> list[int]:
    inputs = 2 * padded_size(layout.in_features)
    return [_HEADER, *[inputs] * (parts > 0), *[inputs, 4 * _panel_rows(layout)] * (parts - 1)]


def packed_shape(layout: Layout, parts: int = 1 + MOST_DIRECTIONS) -> tuple[int, int]:
    """With room for a conditioning of so many parts, if the format has any."""
    width = -(-sum(_part_sizes(layout.format, layout.in_features)) // 4) * 4
    tail = 4 * layout.in_features if layout.format.ordered else 0
    tail += sum(_conditioning_sizes(layout, parts)) if layout.format.conditioned else 0
    return _panel_rows(layout) + -(-tail // width), width


class Offsets(NamedTuple):
    """In bytes, for a kernel that computes its own addresses."""

    panel_bytes: int
    scales: int
    trailer: int
    """These two within a panel."""
    tail: int
    """What follows the last panel. The next three are within that, and of the first direction."""
    balance: int
    directions: int
    loadings: int
    direction_bytes: int


def offsets(layout: Layout) -> Offsets:
    width, sizes = packed_shape(layout)[1], _part_sizes(layout.format, layout.in_features)
    scales, trailer = itertools.accumulate(PANEL * size for size in sizes[:2])
    balance, directions, loadings, end = itertools.accumulate(_conditioning_sizes(layout, 2))
    return Offsets(
        PANEL * width, scales, trailer, _panel_rows(layout) * width,
        balance, directions, loadings, end - directions,
    )  # fmt: skip


def check_packed(packed: Tensor, layout: Layout) -> None:
    if packed.dtype is not DTYPE or packed.shape != packed_shape(layout):
        raise ValueError(
            f"a {layout.out_features} x {layout.in_features} weight in format {layout.format} "
            f"packs to {DTYPE} {list(packed_shape(layout))}, got {packed.dtype} {[*packed.shape]}"
        )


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


def _tail(packed: Tensor, layout: Layout) -> Tensor:
    return packed[_panel_rows(layout) :].flatten()


def _conditioning_parts(packed: Tensor, layout: Layout, count: int) -> list[Tensor]:
    """Views of the balance, then of each direction and its loadings."""
    sizes = _conditioning_sizes(layout, count)
    balance, *rest = _tail(packed, layout)[: sum(sizes)].split(sizes)[1:]
    kinds = (torch.bfloat16, layout.in_features), (torch.float32, layout.out_features)
    typed = zip([balance, *rest], [kinds[0], *kinds * (count - 1)], strict=True)
    return [part.view(dtype)[:length] for part, (dtype, length) in typed]


def _write_conditioning(packed: Tensor, layout: Layout, conditioning: Conditioning | None) -> None:
    tail = _tail(packed, layout).zero_()
    if conditioning is not None:
        balance, directions, loadings = conditioning
        tail[:4].view(torch.int32).fill_(count := part_count(conditioning))
        pairs = zip(directions, loadings.T, strict=True)
        sources = [balance, *(source for pair in pairs for source in pair)]
        for part, source in zip(_conditioning_parts(packed, layout, count), sources, strict=True):
            part.copy_(source)


def _read_conditioning(packed: Tensor, layout: Layout, rows: Tensor | slice) -> Conditioning | None:
    count = int(_tail(packed, layout)[:4].view(torch.int32)) if layout.format.conditioned else 0
    if count == 0:
        return None
    if not 0 < count <= 1 + MOST_DIRECTIONS:
        raise ValueError(f"a packed weight is damaged: its header counts {count} parts")
    balance, *rest = _conditioning_parts(packed, layout, count)
    loadings = torch.stack([balance.new_zeros(layout.out_features).float(), *rest[1::2]], 1)
    vectors = torch.stack([balance, *rest[::2]])
    return Conditioning(vectors[0], vectors[1:], loadings[rows, 1:].contiguous())


def pack(weight: Quantized) -> Tensor:
    layout = Layout(weight.format, len(weight.codes), weight.in_features)
    packed = weight.codes.new_empty(packed_shape(layout), dtype=DTYPE)
    pack_into(packed, weight)
    return packed


def pack_into(packed: Tensor, weight: Quantized) -> None:
    """A few rows at a time, so that no further copy of the whole is made."""
    format, in_features = weight.format, weight.in_features
    layout = Layout(format, len(weight.codes), in_features)
    parts = _parts(packed.zero_(), layout)
    for block in row_blocks(*layout[1:]):
        rows, panels = select(weight, block), slice(block.start // PANEL, -(-block.stop // PANEL))
        words = format.code_type.to_words(rows.codes.view(torch.uint8))
        sources = words.contiguous().view(torch.int32), rows.scales, format.code_type.trailer(rows)
        extras = (getattr(rows, name) for name in format.extra_parts(in_features))
        for part, source in zip(parts, (*sources, *extras), strict=True):
            if source is not None:
                part[panels] = _interleave(source)
    if weight.order is not None:
        _tail(packed, layout).view(torch.int32)[:in_features] = weight.order
    if format.conditioned:
        _write_conditioning(packed, layout, weight.conditioning)


def unpack(packed: Tensor, layout: Layout, rows: Tensor | None = None) -> Quantized:
    """The whole weight, or the output channels that `rows` lists."""
    format, out_features, in_features = layout
    chosen = slice(out_features) if rows is None else rows
    code_type, zeros, order = format.code_type, None, None
    words, scales, trailer, *rest = _parts(packed, layout)
    words = _items(words, torch.int32, chosen).view(torch.uint8)
    codes = code_type.from_words(words).view(code_type.dtype)
    scales = _items(scales, format.scale_dtype, chosen)
    if code_type.has_zeros:
        zeros = code_type.split(_items(trailer, torch.uint8, chosen))[:, : scales.shape[1]]
    if format.ordered:
        order = _tail(packed, layout).view(torch.int32)[:in_features]
    conditioning = _read_conditioning(packed, layout, chosen)
    kinds = zip(format.extra_parts(in_features).items(), rest, strict=True)
    extras = {name: _items(part, dtype, chosen) for (name, (dtype, _)), part in kinds}
    return Quantized(format, in_features, codes, scales, zeros, order, conditioning, **extras)


def pack_panels(rows: Tensor, format: Format, panels: Tensor) -> None:
    """Rounds some rows as they are, a few at a time."""
    for block in row_blocks(*rows.shape):
        whole = panels[block.start : block.stop + -block.stop % PANEL]
        whole.copy_(pack(format.code_type.round_rows(rows[block], format))[: len(whole)])


def fill(
    packed: Tensor, weight: Tensor, format: Format, conditioning: Conditioning | None,
    pack_panels: Callable[[Tensor, Format, Tensor], None] = pack_panels,
) -> None:  # fmt: skip
    """Rounds a weight into `packed`, without a float32 copy of the whole."""
    if conditioning is None:
        pack_panels(weight, format, packed)
    else:
        for rows in row_blocks(*weight.shape):
            pack_panels(conditioning.remainder(weight, rows), format, packed[rows.start :])
    if format.conditioned:
        _write_conditioning(packed, Layout(format, *weight.shape), conditioning)


def quantize_and_pack(weight: Tensor, format: Format) -> Tensor:
    """`pack(quantize(weight, format))`."""
    packed = weight.new_empty(packed_shape(Layout(format, *weight.shape)), dtype=DTYPE)
    fill(packed, weight, format, conditioning_for(weight, format))
    return packed
