// The int8 product of many rows, for instruction sets that multiply bytes into 16-bit lanes.
//
// A quad is four consecutive words of a row or a column. Their low halves meet in one lane and
// their high halves in another, so a lane sums eight products before it is widened. That takes 2.5
// instructions per vector where `dot_bytes` takes 4, and is exact for any codes:
//
// 1. The multiply wants one unsigned operand, so weights are taken plus 128. It cannot saturate
//    while each pair of the row's codes sums to at most 128 in magnitude.
// 2. A lane starts at -128 times the sum of the row's eight codes. Additions wrap, so it ends at
//    the true sum modulo 2^16.
// 3. By Cauchy-Schwarz the true sum fits in int16 if the squares of the row's eight codes sum to at
//    most kRowSquares, and those of the column's to at most kColumnSquares.
//
// A row's pairs that would break 1 or 3 are spilled: left out of their quads, and added afterwards.
// Where a panel's quad breaks 3, each product is widened on its own.
#pragma once

#include <functional>
#include <optional>

#include "runtime/workspace.h"
#include "simd/tile.h"

namespace qcompile {
namespace {

#ifdef QCOMPILE_HAS_SHORT_SUMS

constexpr int kQuadWords = 4;

// Rotated codes are near Gaussian, with a deviation of 35 to 41. With these bounds 3 to 8% of the
// rows' words spill, and 1 to 10% of a panel's quads are too large.
constexpr std::uint16_t kRowSquares = 27000;
constexpr std::uint16_t kColumnSquares = INT16_MAX * INT16_MAX / kRowSquares;

QCOMPILE_INLINE Shorts pair_sums(Ints codes) { return dot_pairs(splat(0x01010101), codes); }

// A code of -128 can make the result too large, but never too small.
QCOMPILE_INLINE Shorts pair_squares(Ints codes) {
  return dot_pairs(abs_bytes(codes), abs_bytes(codes));
}

// A block's rows of codes, as quads and spills.
class RowQuads {
 public:
  struct Quad {
    std::int32_t words[kQuadWords];
    std::int32_t short_start;  // -128 times the sum of each lane's codes, modulo 2^16.
    std::int32_t wide_start;   // -128 times the sum of all its codes.
  };

  // The spilled codes of one word that share a sign. Their magnitudes are the unsigned operand, so
  // the weights need no offset.
  struct Spill {
    std::int32_t line;  // In bytes from the start of a panel.
    std::int32_t magnitudes;
    std::int32_t sign;  // 1 or -1, in each half.
  };

  RowQuads() = default;

  RowQuads(Index capacity, Index depth, Index panels, Workspace& workspace) : words_(depth / 4) {
    if (capacity < kFewestRows || depth < kLeastDepth || panels < kFewestPanels) return;
    quads_ = workspace.take<Quad>(capacity * quads_per_row());
    // The row that passes the limit is written whole.
    spills_ = workspace.take<Spill>(most_spills(capacity) + 2 * words_);
    first_spills_ = workspace.take<const Spill*>(capacity + 1);
  }

  // Holds no rows afterwards if `dot_bytes` would multiply these faster.
  void arrange(const char* codes, Index stride, Index rows) {
    rows_ = 0;
    if (!quads_ || rows < kFewestRows) return;
    Spill* end = spills_;
    for (Index row = 0; row < rows; ++row) {
      first_spills_[row] = end;
      end = arrange_row(codes + row * stride, quads_ + row, rows, end);
      // Gives up early, but not for a few bad rows at the start.
      if (end - spills_ > most_spills(std::min(row + 8, rows))) return;
    }
    first_spills_[rows] = end;
    rows_ = rows;
  }

  Index rows() const { return rows_; }
  Index quads_per_row() const { return words_ / kQuadWords; }

  // Every row's first quad, then every row's second, and so on.
  const Quad* quads() const { return quads_; }
  const Spill* first_spill(Index row) const { return first_spills_[row]; }

 private:
  // Smaller products do not repay checking the weights and arranging the rows.
  static constexpr Index kFewestRows = 5, kLeastDepth = 192, kFewestPanels = 3;

  // More would cost what the quads save. A wide token's remainder is uniform, and mostly spills.
  Index most_spills(Index rows) const { return rows * words_ / 4; }

  // Gives each word the sums of its quad's two lanes.
  template <class Add>
  static QCOMPILE_INLINE Shorts sum_quads(Shorts x, Add add) {
    x = add(x, Shorts(swap_lanes<1>(Ints(x), EachLane{})));
    return add(x, Shorts(swap_lanes<2>(Ints(x), EachLane{})));
  }

  static QCOMPILE_INLINE Ints within_bounds(Ints codes) {
    codes &= Ints(pair_sums(codes) + 128 <= 256);
    // A lane that is too large keeps only the pairs within their share of the bound.
    const Shorts squares = pair_squares(codes);
    return codes & Ints((sum_quads(squares, add_saturating) <= kRowSquares) |
                        (squares <= kRowSquares / kQuadWords));
  }

  Spill* arrange_row(const char* row, Quad* quad, Index quad_stride, Spill* spill) const {
    for (Index word = 0, end = words_; word < end; word += kLanes) {
      const Ints codes = read<Ints>(row + 4 * word), kept = within_bounds(codes);
      quad = write_quads(kept, quad, quad_stride);
      spill = write_spills(codes ^ kept, word, spill);
    }
    return spill;
  }

  static QCOMPILE_INLINE Quad* write_quads(Ints codes, Quad* quad, Index stride) {
    const Shorts sums = sum_quads(pair_sums(codes), std::plus());
    const Ints short_starts = Ints(-(sums << 7)), wide_starts = widen(sums) * -128;
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; i += kQuadWords, quad += stride) {
      std::memcpy(quad->words, reinterpret_cast<const char*>(&codes) + 4 * i, sizeof quad->words);
      quad->short_start = short_starts[i];
      quad->wide_start = wide_starts[i];
    }
    return quad;
  }

  static QCOMPILE_INLINE Spill* write_spills(Ints codes, Index first_word, Spill* spill) {
    const Ints positive = positive_bytes(codes), negative = abs_bytes(codes ^ positive);
    for (unsigned bits = sign_bits(codes != 0); bits != 0; bits &= bits - 1) {
      const int i = __builtin_ctz(bits);
      const auto line = std::int32_t((first_word + i) * kLine);
      // Writing both and keeping those that are not empty saves two unpredictable branches.
      *spill = {line, positive[i], 0x00010001};
      spill += positive[i] != 0;
      *spill = {line, negative[i], -1};
      spill += negative[i] != 0;
    }
    return spill;
  }

  Index words_ = 0;
  Index rows_ = 0;
  Quad* quads_ = nullptr;
  Spill* spills_ = nullptr;
  const Spill** first_spills_ = nullptr;
};

// The products of all rows with one panel. Each quad of the panel stays in registers while the rows
// pass, and so is read and checked once.
class ShortSums {
  static_assert(kTilePanels == 1);

 public:
  // Multiplies the quads, and fetches the panel at `ahead` meanwhile.
  ShortSums(const RowQuads& left, const char* panel, const char* ahead)
      : left_(left), panel_(panel) {
    if (left.rows() == 0) return;
    sums_ = workspace_.emplace().take<TileSums>(left.rows());
    multiply_quads(ahead);
  }

  // False if the rows were left to `dot_bytes`.
  explicit operator bool() const { return sums_ != nullptr; }

  // Gives the whole sums of some rows, spills included.
  QCOMPILE_INLINE void finish(Index first_row, Index rows, TileSums* to) const {
    for (Index row = first_row; row < first_row + rows; ++row, ++to) {
      TileSums sums;
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) sums[v] = sums_[row][v];
      for (auto* spill = left_.first_spill(row); spill != left_.first_spill(row + 1); ++spill) {
#pragma GCC unroll 8
        for (int v = 0; v < kTileVectors; ++v) {
          const Shorts pairs =
              dot_pairs(splat(spill->magnitudes), weights(panel_ + spill->line, 0, v));
          sums[v] += widen(pairs, Shorts(splat(spill->sign)));
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) (*to)[v] = sums[v];
    }
  }

 private:
  static constexpr Index kQuadSize = kQuadWords * kLine;

  static QCOMPILE_INLINE Ints weights(const char* lines, int line, int vector) {
    return read<Ints>(lines + line * kLine + vector * sizeof(Ints));
  }

  static QCOMPILE_INLINE bool is_within_bound(const char* lines) {
    Shorts largest;
#pragma GCC unroll 8
    for (int v = 0; v < kTileVectors; ++v) {
      Shorts squares = pair_squares(weights(lines, 0, v));
#pragma GCC unroll 8
      for (int i = 1; i < kQuadWords; ++i)
        squares = add_saturating(squares, pair_squares(weights(lines, i, v)));
      largest = v == 0 ? squares : largest > squares ? largest : squares;
    }
    return none_above(largest, kColumnSquares);
  }

  // Multiplies one quad of each row by the four lines.
  template <bool kShort>
  static QCOMPILE_INLINE void add_quads(const RowQuads::Quad* quad, Index rows, const char* lines,
                                        TileSums* sums) {
    Ints right[kQuadWords][kTileVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kQuadWords; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v)
        right[i][v] = weights(lines, i, v) ^ std::int32_t(0x80808080);
    }
#pragma GCC unroll 4
    for (Index row = 0; row < rows; ++row, ++quad, ++sums) {
      const Ints start = splat(kShort ? quad->short_start : quad->wide_start);
      TileSums partial;
#pragma GCC unroll 8
      for (int i = 0; i < kQuadWords; ++i) {
        const Ints word = splat(quad->words[i]);
#pragma GCC unroll 8
        for (int v = 0; v < kTileVectors; ++v) {
          const Ints sum = i == 0 ? start : partial[v];
          const Shorts pairs = dot_pairs(right[i][v], word);
          partial[v] = in_order(kShort ? Ints(Shorts(sum) + pairs) : sum + widen(pairs));
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v)
        (*sums)[v] += kShort ? widen(Shorts(partial[v])) : partial[v];
    }
  }

  __attribute__((noinline)) void multiply_quads(const char* ahead) const {
    const Index rows = left_.rows(), size = left_.quads_per_row() * kQuadSize;
    const RowQuads::Quad* quads = left_.quads();
    const char* const panel = panel_;
    TileSums* const sums = sums_;
    std::memset(sums, 0, rows * sizeof(TileSums));
    bool fits = is_within_bound(panel);
    for (Index at = 0; at < size; at += kQuadSize, quads += rows) {
#pragma GCC unroll 8
      for (int i = 0; i < kQuadWords; ++i) __builtin_prefetch(ahead + at + i * kLine, 0, 2);
      // The branch cannot be predicted, but costs little if its answer is known a quad early.
      const Index next = at + kQuadSize;
      if (std::exchange(fits, next < size && is_within_bound(panel + next))) {
        add_quads<true>(quads, rows, panel + at, sums);
      } else {
        add_quads<false>(quads, rows, panel + at, sums);
      }
    }
  }

  const RowQuads& left_;
  const char* const panel_;
  std::optional<Workspace> workspace_;
  TileSums* sums_ = nullptr;
};

#else

// Other instruction sets leave all rows to `dot_bytes`.
struct RowQuads {
  RowQuads() = default;
  RowQuads(Index, Index, Index, Workspace&) {}
  void arrange(const char*, Index, Index) {}
};

struct ShortSums {
  ShortSums(const RowQuads&, const char*, const char*) {}
  explicit operator bool() const { return false; }
  void finish(Index, Index, TileSums*) const {}
};

#endif

}  // namespace
}  // namespace qcompile
