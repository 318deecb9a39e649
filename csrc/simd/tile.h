// The micro-kernel behind every product: a few rows times a few panels, summed in registers.
//
// A panel holds 16 columns of the right operand as lines of 16 words. A word is 4 bytes: four
// int8, two bfloat16 or one float32, consecutive along the summed dimension. The layout is the
// same on every instruction set.
//
//   line 0:  | column 0, word 0 | column 1, word 0 | ... | column 15, word 0 |
//   line 1:  | column 0, word 1 | ...
#pragma once

#include <type_traits>

#include "simd/elements.h"

namespace qcompile {
namespace {

constexpr int kPanelWidth = 16;
constexpr int kLine = 4 * kPanelWidth;
constexpr int kPanelVectors = kPanelWidth / kLanes;
constexpr int kTileWidth = kTilePanels * kPanelWidth;
constexpr int kTileVectors = kTileWidth / kLanes;

using TileSums = Ints[kTileVectors];

QCOMPILE_INLINE void clear(TileSums* sums, Index rows) {
  for (Index row = 0; row < rows; ++row) {
    for (int v = 0; v < kTileVectors; ++v) sums[row][v] = Ints{};
  }
}

using EachTileShape = std::make_integer_sequence<int, kTileRows * kTilePanels>;

struct Int8Dot {
  using Sums = Ints;
  static QCOMPILE_INLINE Ints dot(Ints sum, Ints left, Ints right) {
    return dot_bytes(sum, left, right);
  }
};

struct Float32Dot {
  using Sums = Floats;
  using Element = Float32;
  static constexpr int kPerWord = 1;
  static QCOMPILE_INLINE Floats dot(Floats sum, Ints left, Ints right) {
    return fma(Floats(left), Floats(right), sum);
  }
  static QCOMPILE_INLINE Ints words(const Floats* values) { return Ints(values[0]); }
};

// The fastest product with at least 16 bits per operand.
#ifdef QCOMPILE_HAS_BFLOAT16
struct HalfDot {
  using Sums = Floats;
  using Element = BFloat16;
  static constexpr int kPerWord = 2;
  static QCOMPILE_INLINE Floats dot(Floats sum, Ints left, Ints right) {
    return dot_bfloat16(sum, left, right);
  }
  static QCOMPILE_INLINE Ints words(const Floats* values) {
    return pair_bfloat16(values[0], values[1]);
  }
};
#else
using HalfDot = Float32Dot;
#endif

enum class Mode {
  plain,
  accumulate,  // Adds to the sums that are there.
  stream,      // Fetches `ahead` meanwhile.
};

// Strides are in bytes.
struct Tile {
  const void* left;
  Index left_stride;
  const char* panels;
  Index panel_stride;
  Index words;
  void* sums;
  Index sums_stride;
  // Panels to fetch meanwhile, advancing `ahead_step` bytes per word.
  const char* ahead = nullptr;
  Index ahead_step = 0;
};

// One vector of the same line in consecutive panels.
QCOMPILE_INLINE Ints read_line(const char* line, Index panel_stride, int vector) {
  return read<Ints>(line + vector / kPanelVectors * panel_stride +
                    vector % kPanelVectors * sizeof(Ints));
}

// Multiplies one word of each row by a line.
template <class Dot, class Sums, int kRows, int kVectors>
QCOMPILE_INLINE void add_products(Sums (&sums)[kRows][kVectors], const char* left,
                                  Index left_stride, const Ints (&right)[kVectors]) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    const Ints word = splat(read<std::int32_t>(left + r * left_stride));
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::dot(sums[r][v], word, right[v]);
  }
}

// What a product fetches from `ahead` at each word. Panels that take turns save instructions, but
// need a step of at most a line in kTilePanels words, and whole turns.
enum class Fetch { nothing, each_panel, in_turns };

// Each sum begins as `start(row, vector)`, and is given to `finish(row, vector, sum)`.
template <class Dot, Fetch kFetch, int kRows, int kPanels, class Start, class Finish>
QCOMPILE_INLINE void multiply_lines(const Tile& tile, Start start, Finish finish) {
  using Sums = typename Dot::Sums;
  constexpr int kVectors = kPanels * kPanelVectors;
  const Index left_stride = tile.left_stride, panel_stride = tile.panel_stride,
              ahead_step = tile.ahead_step;
  Sums sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[r][v] = start(r, v);
  }

  const char* left = static_cast<const char*>(tile.left);
  const char *line = tile.panels, *ahead = tile.ahead;
  const char* const end = line + tile.words * kLine;
  constexpr int kWords = kFetch == Fetch::in_turns ? kTilePanels : 1;
  do {
#pragma GCC unroll 8
    for (int w = 0; w < kWords; ++w) {
      Ints right[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) right[v] = read_line(line + w * kLine, panel_stride, v);
#pragma GCC unroll 8
      for (int p = w; kFetch != Fetch::nothing && p < kTilePanels; p += kWords)
        __builtin_prefetch(ahead + p * panel_stride, 0, 2);
      add_products<Dot>(sums, left + 4 * w, left_stride, right);
    }
    ahead += kWords * ahead_step;
    left += 4 * kWords;
    line += kWords * kLine;
  } while (line != end);

#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) finish(r, v, sums[r][v]);
  }
}

#ifndef QCOMPILE_HAS_BYTE_MATRICES
constexpr bool kMultipliesRowPairs = false;
#else
constexpr bool kMultipliesRowPairs = true;

// Takes two rows and two lines at a time; an int8 row has an even number of words. An odd last row
// is paired with itself.
template <Mode kMode, int kRows>
void multiply_row_pairs(const Tile& tile) {
  constexpr int kPairs = (kRows + 1) / 2, kVectors = kPanelVectors;
  const auto word_of = [&](int row, Index word) {
    return static_cast<const char*>(tile.left) + std::min(row, kRows - 1) * tile.left_stride +
           4 * word;
  };
  RowPair sums[kPairs][kVectors] = {};
  for (Index word = 0; word < tile.words; word += 2) {
    if constexpr (kMode == Mode::stream) {
      for (const Index ahead : {word, word + 1})
        __builtin_prefetch(tile.ahead + ahead * tile.ahead_step, 0, 2);
    }
    Ints left[kPairs];
#pragma GCC unroll 8
    for (int p = 0; p < kPairs; ++p)
      left[p] = RowPair::read_left(word_of(2 * p, word), word_of(2 * p + 1, word));
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const char* line = tile.panels + word * kLine + v * sizeof(Ints);
#pragma GCC unroll 8
      for (int p = 0; p < kPairs; ++p)
        sums[p][v].add(left[p], read<Ints>(line), read<Ints>(line + kLine));
    }
  }

#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      char* to = static_cast<char*>(tile.sums) + r * tile.sums_stride + v * sizeof(Ints);
      write(to, sums[r / 2][v].row(r % 2) + (kMode == Mode::accumulate ? read<Ints>(to) : Ints{}));
    }
  }
}
#endif

template <class Dot, Mode kMode, int kRows, int kPanels>
void multiply_tile(const Tile& tile) {
#ifdef QCOMPILE_HAS_BYTE_MATRICES
  if constexpr (std::is_same_v<Dot, Int8Dot> && kRows > 1)
    return multiply_row_pairs<kMode, kRows>(tile);
#endif
  using Sums = typename Dot::Sums;
  const auto place = [sums = static_cast<char*>(tile.sums), stride = tile.sums_stride](
                         int r, int v) { return sums + r * stride + v * sizeof(Sums); };
  multiply_lines<Dot, kMode == Mode::stream ? Fetch::each_panel : Fetch::nothing, kRows, kPanels>(
      tile,
      [&](int r, int v) { return kMode == Mode::accumulate ? read<Sums>(place(r, v)) : Sums{}; },
      [&](int r, int v, Sums sum) { write(place(r, v), sum); });
}

template <class Dot, Mode kMode, int... kShape>
QCOMPILE_INLINE void multiply_shape(Index shape, const Tile& tile,
                                    std::integer_sequence<int, kShape...>) {
  static constexpr void (*kKernels[])(const Tile&) = {
      multiply_tile<Dot, kMode, kShape / kTilePanels + 1, kShape % kTilePanels + 1>...};
  kKernels[shape](tile);
}

// Multiplies up to kTileRows rows by up to kTilePanels panels.
template <class Dot, Mode kMode>
QCOMPILE_INLINE void multiply(Index rows, Index panels, const Tile& tile) {
  multiply_shape<Dot, kMode>((rows - 1) * kTilePanels + panels - 1, tile, EachTileShape{});
}

// Multiplies up to kTileRows rows by any number of panels.
template <class Dot, Mode kMode>
QCOMPILE_INLINE void multiply_across(Index rows, Index panels, Tile tile) {
  for (; panels > 0; panels -= kTilePanels) {
    multiply<Dot, kMode>(rows, std::min<Index>(panels, kTilePanels), tile);
    tile.panels += kTilePanels * tile.panel_stride;
    tile.sums = static_cast<char*>(tile.sums) + kTilePanels * kLine;
  }
}

// Makes 16 rows the columns of a panel. `words` is a multiple of 4, but whole vectors are read.
inline void set_columns(char* panel, const void* rows, Index row_stride, Index words) {
  for (Index word = 0; word < words; word += kLanes) {
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const char* const first = static_cast<const char*>(rows) + column * row_stride + 4 * word;
      transpose(Batch<kLanes>::of([&](int i) {
        return read<Floats>(first + i * row_stride);
      })).for_each([&](int i, Floats line) {
        if (word + i / 4 * 4 < words) write(panel + (word + i) * kLine + 4 * column, line);
      });
    }
  }
}

}  // namespace
}  // namespace qcompile
