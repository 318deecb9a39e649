// The product with the weights of block_panels.h, one panel at a time.
#pragma once

#include "linear/block_panels.h"
#include "linear/streams.h"

namespace qcompile {
namespace {

struct BlockTile {
  const GroupedLayout& layout;
  const char* left;
  Index left_stride;
  const char* panel;
  Ints* totals;       // Floats. Those of the next row are a `TileSums` further.
  const char* ahead;  // A panel to fetch meanwhile.
};

// The exact sums of a span that starts at `first_word` of its run.
template <class Code, int kSpan, int kRows>
QCOMPILE_INLINE void sum_small_codes(Ints (&sums)[kRows][kPanelVectors], const char* run,
                                     int first_word, const char* left, Index left_stride) {
#ifdef QCOMPILE_HAS_SHORT_SUMS
  // So many words of codes times 127 fit in the 16 bits that hold a pair from each.
  constexpr int kBatch = std::min(kSpan / 4, Code::kLargest < 16 ? 8 : Code::kLargest < 32 ? 4 : 2);
  Shorts shorts[kRows][kPanelVectors] = {};
#endif
#pragma GCC unroll 8
  for (int word = 0; word < kSpan / 4; ++word) {
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      const Ints right = Code::decode(run + v * sizeof(Ints), first_word + word);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Ints codes = splat(read<std::int32_t>(left + r * left_stride + 4 * word));
#ifdef QCOMPILE_HAS_SHORT_SUMS
        const Shorts pairs = dot_pairs(right, codes);
        shorts[r][v] = word % kBatch ? Shorts(in_order(Ints(shorts[r][v] + pairs))) : pairs;
        if (word % kBatch == kBatch - 1) sums[r][v] += widen(shorts[r][v]);
#else
        sums[r][v] = UnsignedCodes<4>::dot(sums[r][v], codes, right);
#endif
      }
    }
  }
}

template <class Code, int kSpan, int kRows>
QCOMPILE_INLINE void sum_levels(Floats (&sums)[kRows][kPanelVectors], const char* run,
                                int first_word, const char* left, Index left_stride) {
#pragma GCC unroll 32
  for (int i = 0; i < kSpan; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats level = Code::level(run + v * sizeof(Ints), 4 * first_word + i);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r)
        sums[r][v] = fma(splat(read<float>(left + r * left_stride + 4 * i)), level, sums[r][v]);
    }
  }
}

template <class Code, int kSpan, int kRows>
QCOMPILE_FLATTEN void multiply_block_panel(const BlockTile& given) {
  const BlockTile tile = given;
  const GroupedLayout layout = tile.layout;
  const Index ahead_step = ceil_div(layout.panel_size, layout.depth / kCodeRun);
  const int group_shift = __builtin_ctzll(layout.format.group | kFactorWidth);
  const bool is_one_group = layout.groups == 1;
  Floats totals[kRows][kPanelVectors] = {};
  const char *run = tile.panel, *ahead = tile.ahead;
  for (Index first = 0; first < layout.depth; first += kCodeRun, run += Code::kBits * kLine) {
#pragma GCC unroll 8
    for (int line = 0; line < Code::kBits + 2; ++line)
      __builtin_prefetch(ahead + line * kLine, 0, 2);
    ahead += ahead_step;
#pragma GCC unroll 2
    for (int within = 0; within < kCodeRun; within += kSpan) {
      const Index channel = first + within, group = is_one_group ? 0 : channel >> group_shift;
      std::conditional_t<Code::kIsFloat, Floats, Ints> sums[kRows][kPanelVectors] = {};
      if constexpr (Code::kIsFloat) {
        sum_levels<Code, kSpan>(sums, run, within / 4, tile.left + 4 * channel, tile.left_stride);
      } else {
        sum_small_codes<Code, kSpan>(sums, run, within / 4, tile.left + channel, tile.left_stride);
      }
      const char* const spans = tile.left + layout.left_size + channel / kSpan * sizeof(Span);
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) {
        const BlockScale<Code> block(layout, tile.panel, group, channel, v * kLanes);
        const Floats scale = block.scale * Code::kUnit;
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          Floats exact = __builtin_convertvector(sums[r][v], Floats);
          if constexpr (!Code::kIsFloat) {
            const Span input = read<Span>(spans + r * tile.left_stride);
            exact *= input.step;
            if (Code::kZero) exact = fma(splat(-1.f * Code::kZero), splat(input.sum), exact);
            if (Code::kHasMinimums)
              totals[r][v] = fma(-block.minimum, splat(input.sum), totals[r][v]);
          }
          totals[r][v] = fma(exact, scale, totals[r][v]);
        }
      }
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kPanelVectors; ++v) tile.totals[r * kTileVectors + v] = Ints(totals[r][v]);
  }
}

// Takes at most four rows at a time: more would repay little, and take long to compile.
__attribute__((noinline)) void multiply_blocks(Index rows, BlockTile tile) {
  constexpr int kMostRows = std::min(kTileRows, 4);
  with_block_codes(tile.layout.format.codes, [&](auto code) {
    using Code = decltype(code);
    for (; rows > 0; rows -= kMostRows) {
      with_rows(std::min<Index>(rows, kMostRows), [&](auto count) {
        constexpr int kRows = std::min<int>(count, kMostRows);
        tile.layout.format.span == kCodeRun ? multiply_block_panel<Code, kCodeRun, kRows>(tile)
                                            : multiply_block_panel<Code, kCodeRun / 2, kRows>(tile);
      });
      tile.left += kMostRows * tile.left_stride;
      tile.totals += kMostRows * kTileVectors;
    }
  });
}

// Decoding takes long enough for one stream of memory to keep up, so the panels take turns whole.
[[maybe_unused]] void stream_blocks(Index rows, const Streams& streams, StreamedRows left,
                                    const GroupedLayout& layout) {
  const char* panel = streams.panels.first;
  for (Index k = 0; k < streams.count; ++k, panel += streams.panels.stride) {
    const char* const next =
        k + 1 < streams.count ? panel + streams.panels.stride : streams.ahead.first;
    multiply_blocks(rows, {layout, left.codes, left.stride, panel, *left.sums_of(k), next});
  }
}

}  // namespace
}  // namespace qcompile
