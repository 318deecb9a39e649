// The product with the weights of grouped_panels.h. Sums are exact within a span of channels, and
// are then scaled and added to float totals.
#pragma once

#include "linear/grouped_panels.h"
#include "linear/streams.h"
#include "runtime/workspace.h"

namespace qcompile {
namespace {

// Reads the right operands of a tile from its panels, line by line.
template <class Code>
struct PackedLines {
  const char* line;
  Index panel_stride;

  template <int kVectors>
  QCOMPILE_INLINE void read(int part, int rows, Ints (&right)[kVectors]) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      right[v] = Code::decode(read_line(line, panel_stride, v), part, rows);
    // Reading the line again costs less than the registers that would hold it.
    if (rows > 1) asm("" : "+r"(line));
    if (part == Code::kParts - 1) line += kLine;
  }
};

// Reads them from what `decode_panels` wrote.
struct DecodedLines {
  const char* line;
  Index panel_stride;

  template <int kVectors>
  QCOMPILE_INLINE void read(int, int, Ints (&right)[kVectors]) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v, line += sizeof(Ints)) right[v] = qcompile::read<Ints>(line);
  }
};

// Decodes codes once for many tiles of tokens, in the order that a tile reads them.
__attribute__((noinline)) const char* decode_panels(const GroupedLayout& layout, const char* panels,
                                                    Index count, Workspace& workspace) {
  return with_grouped_codes(layout.format, [&](auto code) {
    Ints* const to = workspace.take<Ints>(layout.codes_size / kLine * code.kParts * kTileVectors);
    const Index stride = layout.panel_size,
                vectors = kTilePanels == 1 ? kTileVectors : count * kPanelVectors;
    Ints* next = to;
    for (const char *line = panels, *end = panels + layout.codes_size; line != end; line += kLine) {
#pragma GCC unroll 4
      for (int part = 0; part < code.kParts; ++part) {
        for (int v = 0; v < vectors; ++v)
          *next++ = code.decode(read_line(line, stride, v), part, 1);
      }
    }
    return reinterpret_cast<const char*>(to);
  });
}

#ifdef QCOMPILE_HAS_SHORT_SUMS
// Spans are multiples of this many channels.
constexpr Index kBatchChannels = 32;

// Sums a batch of 4-bit codes in 16 bits. A lane gets 16 products of at most 15 x 127, which fit.
template <bool kFirst, class Lines, int kRows, int kVectors>
QCOMPILE_INLINE void add_nibbles(Ints (&sums)[kRows][kVectors], const char* left, Index left_stride,
                                 Lines& lines) {
  Ints shorts[kRows][kVectors], right[kVectors];
#pragma GCC unroll 8
  for (int word = 0; word < kBatchChannels / 4; ++word) {
    lines.read(word % 2, kRows, right);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Ints codes = splat(read<std::int32_t>(left + r * left_stride + 4 * word));
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Shorts pairs = dot_pairs(right[v], codes);
        shorts[r][v] = in_order(Ints(word == 0 ? pairs : Shorts(shorts[r][v]) + pairs));
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = (kFirst ? Ints{} : sums[r][v]) + widen(Shorts(shorts[r][v]));
  }
}
#endif

// Sums the products of some channels, and calls `fetch` with the count of lines that it reads.
template <class Code, class Sums, int kRows, int kVectors, class Lines, class Prefetch>
QCOMPILE_INLINE void sum_span(Sums (&sums)[kRows][kVectors], const char* left, Index left_stride,
                              Index channels, Lines& lines, Prefetch fetch) {
  const char* const end = left + channels * Code::Left::kSize;
#ifdef QCOMPILE_HAS_SHORT_SUMS
  if constexpr (Code::kIsNibble) {
    fetch(kBatchChannels / 8);
    add_nibbles<true>(sums, left, left_stride, lines);
    while ((left += kBatchChannels) != end) {
      fetch(kBatchChannels / 8);
      add_nibbles<false>(sums, left, left_stride, lines);
    }
    return;
  }
#endif
  do {
    fetch(1);
#pragma GCC unroll 4
    for (int part = 0; part < Code::kParts; ++part, left += 4) {
      Ints right[kVectors];
      lines.read(part, kRows, right);
      add_products<Code>(sums, left, left_stride, right);
    }
  } while (left != end);
}

// Adds one span's sum to a total.
template <class Code>
QCOMPILE_INLINE Floats add_scaled(Floats total, typename Code::Sums sum, Span input,
                                  const GroupScale& weight) {
  Floats exact = __builtin_convertvector(sum, Floats);
  if (!Code::kIsNested) exact *= input.step;
  if (Code::kHasZeros) exact = fma(-weight.zero, splat(input.sum), exact);
  if (Code::kIsNested) return Floats(Words(total) + Words(round_to_ints(exact * weight.scale)));
  return fma(exact, weight.scale, total);
}

// What a vector of columns' totals count in: for nested codes their fine units, and else one.
template <class Code>
struct Units {
  Units() = default;
  QCOMPILE_INLINE Units(const GroupedLayout& layout, const char* panel, int lane) {
    if (Code::kIsNested) inverses = 1.f / (units = fine_units(layout, panel, lane));
  }

  QCOMPILE_INLINE GroupScale counted(GroupScale group) const {
    return {Code::kIsNested ? group.scale * inverses : group.scale, group.zero};
  }
  QCOMPILE_INLINE Ints finish(Ints total) const {
    return Code::kIsNested ? Ints(to_floats(total) * units) : total;
  }

  Floats units;
  Floats inverses;
};

struct GroupedTile {
  const GroupedLayout& layout;
  const char* left;
  Index left_stride;
  const char* panels;
  const char* decoded;  // Null unless the panels are decoded already.
  GroupScale* scales;   // [group][kTileVectors]
  // The first tile fills `scales` as it goes, while memory is kept busy.
  bool is_first;
  TileSums* totals;
  const char* ahead;  // Panels to fetch meanwhile, advancing `ahead_step` bytes per line.
  Index ahead_step;
};

template <class Code, class Lines, int kRows, int kPanels>
void multiply_grouped_tile(const GroupedTile& given) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const GroupedTile tile = given;
  const GroupedLayout& layout = tile.layout;
  const Index depth = layout.depth, span = layout.format.span, panel_stride = layout.panel_size;
  clear(tile.totals, kRows);
  Lines lines{tile.decoded ? tile.decoded : tile.panels, panel_stride};
  const char* spans = tile.left + layout.left_size;
  const char* ahead = tile.ahead;
  const auto fetch = [&](int count) {
    for (Index at = 0; at == 0 || (count > 1 && at < count * tile.ahead_step); at += kLine) {
#pragma GCC unroll 8
      for (int p = 0; p < kTilePanels; ++p) __builtin_prefetch(ahead + at + p * panel_stride, 0, 2);
    }
    ahead += count * tile.ahead_step;
  };
  const auto panel_of = [&](int v) { return tile.panels + v / kPanelVectors * panel_stride; };
  Units<Code> units[kVectors];
  for (int v = 0; Code::kIsNested && v < kVectors; ++v)
    units[v] = {layout, panel_of(v), v % kPanelVectors * kLanes};
  for (Index group = 0, channel = 0; channel < depth; ++group) {
    GroupScale* const scales = tile.scales + group * kTileVectors;
    for (int v = 0; tile.is_first && v < kVectors; ++v) {
      scales[v] = units[v].counted(
          GroupPlace<Code>(layout, group).at(panel_of(v), v % kPanelVectors * kLanes));
    }
    for (const Index end = std::min(channel + layout.format.group, depth); channel < end;
         channel += span, spans += sizeof(Span)) {
      typename Code::Sums sums[kRows][kVectors] = {};
      sum_span<Code>(sums, tile.left + channel * Code::Left::kSize, tile.left_stride,
                     std::min(span, end - channel), lines, fetch);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Span input = read<Span>(spans + r * tile.left_stride);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          Ints& total = tile.totals[r][v];
          total = Ints(add_scaled<Code>(Floats(total), sums[r][v], input, scales[v]));
        }
      }
    }
  }
  for (int r = 0; Code::kIsNested && r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) tile.totals[r][v] = units[v].finish(tile.totals[r][v]);
  }
}

// Multiplies up to kTileRows rows by up to kTilePanels panels.
template <int... kShape>
__attribute__((noinline)) void multiply_grouped(Index rows, Index panels, const GroupedTile& tile,
                                                std::integer_sequence<int, kShape...>) {
  with_grouped_codes(tile.layout.format, [&](auto code) {
    using Code = decltype(code);
    const auto multiply = [&](auto lines) {
      static constexpr void (*kKernels[])(const GroupedTile&) = {
          multiply_grouped_tile<Code, decltype(lines), kShape / kTilePanels + 1,
                                kShape % kTilePanels + 1>...};
      kKernels[(rows - 1) * kTilePanels + panels - 1](tile);
    };
    if constexpr (Code::kParts > 1 && !Code::kIsNested) {
      if (tile.decoded) return multiply(DecodedLines{});
    }
    multiply(PackedLines<Code>{});
  });
}

// Reads each panel from start to end, so its spans' sums wait for the scales after its codes.
template <class Code, int kRows>
QCOMPILE_FLATTEN __attribute__((noinline)) void stream_grouped(const Streams& streams,
                                                               StreamedRows rows,
                                                               const GroupedLayout& given) {
  using SpanSums = typename Code::Sums[kRows][kPanelVectors];
  const GroupedLayout layout = given;
  const Index depth = layout.depth, span = layout.format.span, count = streams.count;
  Workspace workspace;
  SpanSums* const waiting = workspace.take<SpanSums>(layout.spans * count);
  SpanSums* next = waiting;
  streams.for_each_slice(layout.codes_size_of(span), [&](const char* panel, Index, Index at) {
    const Index channel = std::size_t(at) / kPanelWidth << Code::kIsNibble;
    PackedLines<Code> lines{panel + at, 0};
    SpanSums sums = {};
    sum_span<Code>(sums, rows.codes + channel * Code::Left::kSize, rows.stride,
                   std::min(span, depth - channel), lines, [](int) {});
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kPanelVectors; ++i)
      (*next)[i / kPanelVectors][i % kPanelVectors] = sums[i / kPanelVectors][i % kPanelVectors];
    ++next;
  });

  for (Index k = 0; k < count; ++k) {
    const char* const panel = streams.panels.first + k * streams.panels.stride;
    const char* spans = rows.codes + layout.left_size;
    const SpanSums* sums = waiting + k;
    Floats totals[kRows][kPanelVectors] = {};
    Units<Code> units[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) units[v] = {layout, panel, v * kLanes};
    for (Index group = 0, channel = 0; channel < depth; ++group) {
      GroupScale scales[kPanelVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kPanelVectors; ++v)
        scales[v] = units[v].counted(GroupPlace<Code>(layout, group).at(panel, v * kLanes));
      for (const Index end = std::min(channel + layout.format.group, depth); channel < end;
           channel += span, spans += sizeof(Span), sums += count) {
#pragma GCC unroll 32
        for (int i = 0; i < kRows * kPanelVectors; ++i) {
          const int r = i / kPanelVectors, v = i % kPanelVectors;
          totals[r][v] = add_scaled<Code>(totals[r][v], (*sums)[r][v],
                                          read<Span>(spans + r * rows.stride), scales[v]);
        }
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kPanelVectors; ++i) {
      const int r = i / kPanelVectors, v = i % kPanelVectors;
      rows.sums_of(k)[r][v] = units[v].finish(Ints(totals[r][v]));
    }
  }
}

}  // namespace
}  // namespace qcompile
