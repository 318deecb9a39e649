// The int8 product of many rows, for instruction sets with a matrix unit.
//
// 16 lines of a panel are a right operand as they lie, and 64 codes of 16 rows a left one. Two of
// each make four matrices of sums, which fills the eight registers and loads one for each product.
#pragma once

#include "simd/tile.h"

namespace qcompile {
namespace {

#ifdef QCOMPILE_HAS_MATRIX_UNIT

// The unit reads this many rows at once. Those past the last may hold anything, but must exist.
constexpr Index kMatrixRows = 16;

// The products of all rows with up to a tile's width of panels, made a window of rows at a time.
class MatrixSums {
 public:
  // Takes all of `tile` but its sums and its pace of fetching.
  MatrixSums(const Tile& tile, Index rows, Index panels)
      : tile_(tile), rows_(rows), panels_(panels) {
    if (!*this) return;
    // Other libraries set the shapes too, so they are never taken for granted.
    configure_matrices(&kShapes);
    tile_.ahead_step = ceil_div(kLine, ceil_div(rows, kWindow));
  }
  MatrixSums(const MatrixSums&) = delete;

  ~MatrixSums() {
    if (*this) release_matrices();
  }

  // False if the rows are left to `dot_bytes`, for which one tile of them is a single pass too.
  explicit operator bool() const { return rows_ > kTileRows && tile_.words >= kMatrixRows; }

  // Gives the sums of up to kTileRows rows. They must be asked for in order.
  QCOMPILE_INLINE const TileSums* sums_of(Index first_row, Index count) {
    if (first_row + count > end_) advance();
    return window() + kWindow + first_row - end_;
  }

 private:
  static constexpr Index kWindow = 2 * kMatrixRows;

  static constexpr struct alignas(64) {
    std::uint8_t palette[16];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  } kShapes{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  TileSums* window() { return sums_ + kTileRows; }

  __attribute__((noinline)) void advance() {
    // The rows that are asked for may start in the window before.
    if (end_ > 0) std::memcpy(sums_, sums_ + kWindow, kTileRows * sizeof(TileSums));
    const Index rows = std::min(rows_ - end_, kWindow);
    Tile tile = tile_;
    tile.left = static_cast<const char*>(tile.left) + end_ * tile.left_stride;
    tile.ahead += end_ / kWindow * tile.ahead_step * tile.words;
    for (Index panel = 0; panel < panels_; panel += 2) {
      tile.sums = window()[0] + panel;
      if (panel + 1 < panels_) {
        rows > kMatrixRows ? multiply_matrices<2, 2>(tile) : multiply_matrices<1, 2>(tile);
      } else {
        rows > kMatrixRows ? multiply_matrices<2, 1>(tile) : multiply_matrices<1, 1>(tile);
      }
      tile.panels += 2 * tile.panel_stride;
      tile.ahead += 2 * tile.panel_stride;
    }
    add_last_words(rows);
    end_ += kWindow;
  }

  // Registers 0 to 3 have the sums, 4 and 5 the rows, and 6 and 7 the panels.
  template <int kDown, int kAcross>
  static QCOMPILE_INLINE void multiply_matrices(const Tile tile) {
    const char *left = static_cast<const char*>(tile.left), *lines = tile.panels;
    zero_matrix<0>();
    if (kAcross > 1) zero_matrix<1>();
    if (kDown > 1) zero_matrix<2>();
    if (kDown > 1 && kAcross > 1) zero_matrix<3>();
    for (Index end = kMatrixRows, fetched = 0; end <= tile.words; end += kMatrixRows) {
      load_matrix<4>(left, tile.left_stride);
      load_matrix<6>(lines, kLine);
      dot_matrices<0, 4, 6>();
      if (kAcross > 1) load_matrix<7>(lines + tile.panel_stride, kLine);
      if (kAcross > 1) dot_matrices<1, 4, 7>();
      if (kDown > 1) load_matrix<5>(left + kMatrixRows * tile.left_stride, tile.left_stride);
      if (kDown > 1) dot_matrices<2, 5, 6>();
      if (kDown > 1 && kAcross > 1) dot_matrices<3, 5, 7>();
      for (; fetched < end * tile.ahead_step; fetched += kLine) {
        for (int p = 0; p < kAcross; ++p)
          __builtin_prefetch(tile.ahead + fetched + p * tile.panel_stride, 0, 2);
      }
      left += 4 * kMatrixRows;
      lines += kLine * kMatrixRows;
    }
    TileSums* const sums = static_cast<TileSums*>(tile.sums);
    store_matrix<0>(sums[0], sizeof(TileSums));
    if (kAcross > 1) store_matrix<1>(sums[0] + 1, sizeof(TileSums));
    if (kDown > 1) store_matrix<2>(sums[kMatrixRows], sizeof(TileSums));
    if (kDown > 1 && kAcross > 1) store_matrix<3>(sums[kMatrixRows] + 1, sizeof(TileSums));
  }

  // A weight's depth is a multiple of 32, so half a matrix may be left over.
  void add_last_words(Index rows) {
    const Index words = tile_.words % kMatrixRows, first = tile_.words - words;
    const char* const left = static_cast<const char*>(tile_.left) + 4 * first;
    for (Index row = 0; words > 0 && row < rows; row += kTileRows) {
      multiply<Int8Dot, Mode::accumulate>(
          std::min<Index>(rows - row, kTileRows), panels_,
          {left + (end_ + row) * tile_.left_stride, tile_.left_stride, tile_.panels + first * kLine,
           tile_.panel_stride, words, window() + row, sizeof(TileSums)});
    }
  }

  Tile tile_;
  const Index rows_;
  const Index panels_;
  Index end_ = 0;  // The row after the window.
  alignas(kLine) TileSums sums_[kTileRows + kWindow];
};

// Whether a product that takes every path above has the sums of `dot_bytes`.
inline bool matrices_match_vectors() {
  constexpr Index kRows = 3 * kMatrixRows, kWords = 40, kPanels = 3, kPanelSize = kWords * kLine;
  char codes[kRows * 4 * kWords + kPanels * kPanelSize];
  std::uint32_t state = 1;
  for (char& code : codes) code = (state = state * 1664525 + 1013904223) >> 24;
  TileSums expected[1];
  Tile tile{codes, 4 * kWords, codes + kRows * 4 * kWords, kPanelSize, kWords, expected, 0, codes};
  MatrixSums sums(tile, kRows, kPanels);
  for (Index row = 0; row < kRows; ++row) {
    tile.left = codes + row * tile.left_stride;
    multiply<Int8Dot, Mode::plain>(1, kPanels, tile);
    if (std::memcmp(sums.sums_of(row, 1), expected, kPanels * kLine) != 0) return false;
  }
  return true;
}

#else

constexpr Index kMatrixRows = 1;

// Other instruction sets leave all rows to `dot_bytes`.
struct MatrixSums {
  MatrixSums(const Tile&, Index, Index) {}
  explicit operator bool() const { return false; }
  const TileSums* sums_of(Index, Index) { return nullptr; }
};

#endif

}  // namespace

#ifdef QCOMPILE_HAS_MATRIX_UNIT
// For runtime/targets.h. An emulator or a hypervisor may offer a unit that does not work.
bool has_working_matrices() { return matrices_match_vectors(); }
#endif

}  // namespace qcompile
