"""Every instruction set sums int8 codes exactly, also where AVX2's 16-bit lanes would overflow.

The bounds and their proof are in csrc/linear/short_sums.h.
"""

import pytest
import torch
from support import ISAS

from qcompile.config import Config
from qcompile.formats import int8, packing
from qcompile.formats.format import Quantized
from qcompile.formats.int8 import INT8
from qcompile.formats.rotation import block_size, rotate_back
from qcompile.kernels.registry import all_kernels, describe
from qcompile.kernels.selection import select
from qcompile.passes.graph.sites import LinearSite

DEPTH, QUAD, PANEL = 256, 16, 16
CODES = torch.arange(-127, 128)

# The bytes of a quad that hold a code, and their signs. One lane sums the first two bytes of each
# word, and another the last two.
PATTERNS = {
    "both lanes": [1, 1, 1, 1] * 4,
    "low lane": [1, 1, 0, 0] * 4,
    "high lane": [0, 0, 1, 1] * 4,
    "opposite signs": [1, -1, -1, 1] * 4,
    "one code to a word": [0, 0, 1, 0] * 4,
    "three words": [0, 0, 0, 0] + [1, -1, 0, 0] * 3,
    "one pair": [0] * 14 + [1, 1],
}


def assert_exact(rows, columns):
    """Multiplies codes at a scale of one, where float32 holds every sum exactly."""
    x = rotate_back(rows.float()) / block_size(DEPTH)
    tokens = int8.quantize_tokens(x, int8.WIDE_PEAK["dynamic"])
    assert torch.equal(tokens.codes, rows.to(torch.int8))
    weight = Quantized(INT8, DEPTH, columns.to(torch.int8), torch.ones(len(columns), 1))
    expected = rows.float() @ columns.float().T
    site = LinearSite(DEPTH, len(columns), format=str(INT8), stored=True)
    for isa in ISAS:
        config = Config(kernels=[f"cpu_*_{isa}"]).for_device("cpu")
        kernel = select(site, config, describe(torch.device("cpu"), None), all_kernels()).kernel
        assert torch.equal(kernel(x, kernel.prepare(packing.pack(weight)), None), expected), isa


def rows_with(quads, start):
    """The rest of a row is tame, since AVX2 keeps its 16-bit lanes for rows that mostly fit."""
    rows = torch.tensor([32, -32]).repeat(len(quads), DEPTH // 2)
    rows[:, QUAD] = int8.LARGEST
    rows[:, start : start + QUAD] = quads
    return rows


def panels_with(quads, start):
    """One column to a panel, so that no neighbour sends it down the loop for large weights."""
    panels = torch.zeros(len(quads), PANEL, DEPTH, dtype=torch.long)
    index = torch.arange(len(quads))
    panels[index, index % PANEL, start : start + QUAD] = quads
    return panels.flatten(0, 1)


@pytest.mark.parametrize("start", [0, 7 * QUAD, DEPTH - QUAD])
@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_parallel_codes_of_every_size_sum_exactly(pattern, start):
    quads = CODES[:, None] * torch.tensor(pattern)
    # Rounding never gives -128, but a file can hold it.
    lowest = -128 * torch.tensor([pattern]).abs()
    assert_exact(rows_with(quads, start), panels_with(torch.cat([quads, lowest]), start))


def test_uneven_pairs_at_the_edge_of_saturation_sum_exactly():
    pairs = torch.cartesian_prod(CODES, CODES)
    pairs = pairs[(pairs.sum(1).abs() - 128).abs() <= 1]
    extremes = torch.cartesian_prod(*[torch.tensor([-128, -127, 0, 127])] * 2)
    rows, columns = (torch.nn.functional.pad(x, (0, QUAD - 2)) for x in (pairs, extremes))
    assert_exact(rows_with(rows, 0), panels_with(columns, 0))


def test_uneven_quads_against_parallel_weights_sum_exactly():
    def with_lane_norms(lanes, low, high):
        norms = torch.empty(len(lanes), 1, 2, 1).uniform_(low, high)
        scaled = lanes / lanes.norm(dim=(1, 3), keepdim=True) * norms
        return scaled.round().clamp(-127, 127).long().flatten(1)

    lanes = torch.randn(500, 4, 2, 2)
    rows, columns = with_lane_norms(lanes, 150, 220), with_lane_norms(lanes, 190, 205)
    assert_exact(rows_with(rows, 0), panels_with(columns, 0))


@pytest.mark.parametrize("tokens", [5, 6, 17, 200])
@pytest.mark.parametrize("wild_share", [0, 0.1, 1])
def test_full_range_rows_among_ordinary_ones_sum_exactly(tokens, wild_share):
    def draw(count):
        codes = (torch.randn(count, DEPTH) * 40).round().clamp(-127, 127).long()
        wild = torch.randint(-127, 128, (count, DEPTH))
        wild[0::4], wild[1::4], wild[2::4] = 127, -127, torch.tensor([127, -127]).repeat(DEPTH // 2)
        codes = torch.where(torch.rand(count, 1) < wild_share, wild, codes)
        return codes.index_fill(1, torch.tensor(0), int8.LARGEST)

    assert_exact(draw(tokens), draw(200))
