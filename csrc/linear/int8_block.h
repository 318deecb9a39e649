// A block of columns whose weights are int8, or are widened to it.
#pragma once

#include "linear/column_blocks.h"

namespace qcompile {
namespace {

class Int8Block {
 public:
  QCOMPILE_INLINE Int8Block(const Product& product, Range panels, const BlockWork& work,
                            const QuantizedTokens& input, const Frame& frame)
      : input_(input),
        work_(work),
        count_(panels.size()),
        panel_size_(int8_panel_size(input.depth)),
        panels_(as_int8(frame.address(product.weight) + panels.begin * input.panel_size)),
        bias_(bias_of(product, panels, frame)),
        short_sums_(work.sums ? kNoQuads : work.input.quads, panels_, work.ahead),
        matrix_sums_({work.input.codes, input.stride, panels_, panel_size_, input.depth / 4,
                      nullptr, 0, work.ahead},
                     input.row_count, count_) {
    for (Index v = 0; v < kTileVectors; ++v) {
      dequantize_[v] = v < count_ * kPanelVectors
                           ? Dequantizer::at(panels_, input.depth, v * kLanes)
                           : Dequantizer{};
    }
    if (work.sums) return;
    prefetch_tails(work.ahead,
                   input.widened ? input.widened->codes_size : input.depth * kPanelWidth,
                   input.panel_size);
    ahead_step_ = ceil_div(kLine, input.group_count);
  }

  template <int kRows>
  static void stream(const Streams& streams, StreamedRows rows, const QuantizedTokens&) {
    stream_int8<kRows>(streams, rows);
  }

  // Whether `multiply_whole` takes this group: a full tile of tokens, each of one row.
  QCOMPILE_INLINE bool is_whole(const QuantizedTokens::Group& group) const {
    return multiplies_lines_ && group.tokens.size() == kTileRows;
  }

  // Gives the bits of `result`, but scales the sums while they are in registers.
  QCOMPILE_INLINE void multiply_whole(Index index, const TileResults& results) const {
    if (ahead_step_ * kTilePanels <= kLine)
      return multiply_and_scale<Fetch::in_turns>(index, results);
    multiply_and_scale<Fetch::each_panel>(index, results);
  }

  QCOMPILE_INLINE void multiply_group(Index index) {
    const auto& group = input_.groups[index];
    sums_ = work_.sums     ? work_.sums + group.first_row
            : matrix_sums_ ? matrix_sums_.sums_of(group.first_row, group.rows)
                           : tile_;
    if (work_.sums || matrix_sums_) return;
    if (short_sums_) return short_sums_.finish(group.first_row, group.rows, tile_);
    Tile tile = tile_of(index);
    tile.sums = tile_;
    multiply<Int8Dot, Mode::stream>(group.rows, count_, tile);
  }

  QCOMPILE_INLINE TileRow result(Index row, QuantizedTokens::Token token) const {
    return join_rows([&](Index r, int v) { return dequantize_[v](&sums_[row + r][v]); }, token,
                     1 / kRemainderSteps, bias_);
  }

 private:
  static constexpr RowQuads kNoQuads{};

  template <Fetch kFetch>
  QCOMPILE_FLATTEN __attribute__((noinline)) void multiply_and_scale(
      Index index, const TileResults& results) const {
    const auto* const tokens = work_.input.tokens + input_.groups[index].tokens.begin;
    const auto multiply = [&](auto add) {
      multiply_lines<Int8Dot, kFetch, kTileRows, kTilePanels>(
          tile_of(index), [&](int, int v) { return dequantize_[v].start(); },
          [&](int r, int v, Ints sum) {
            const Floats x = fma(dequantize_[v].scale(sum), splat(tokens[r].step), bias_[v]);
            static_cast<UnalignedFloats*>(results.rows[r])[v] = add(x, r, v);
          });
    };
    if (!results.has_residuals) return multiply([](Floats x, int, int) { return x; });
    multiply([&](Floats x, int r, int v) {
      return x + static_cast<const UnalignedFloats*>(results.residuals[r])[v];
    });
  }

  QCOMPILE_INLINE const char* as_int8(const char* panels) {
    if (!input_.widened) return panels;
    char* const wide = workspace_.emplace().take<char>(count_ * panel_size_);
    for (Index p = 0; p < count_; ++p)
      widen_panel(*input_.widened, panels + p * input_.panel_size, wide + p * panel_size_);
    return wide;
  }

  QCOMPILE_INLINE Tile tile_of(Index group) const {
    const Index words = input_.depth / 4;
    return {work_.input.codes + input_.groups[group].first_row * input_.stride,
            input_.stride,
            panels_,
            panel_size_,
            words,
            nullptr,
            sizeof(TileSums),
            work_.ahead + group * ahead_step_ * words,
            ahead_step_};
  }

  std::optional<Workspace> workspace_;
  const QuantizedTokens& input_;
  const BlockWork work_;
  const Index count_;
  const Index panel_size_;
  const char* const panels_;
  const TileRow bias_;
  const ShortSums short_sums_;
  MatrixSums matrix_sums_;
  const bool multiplies_lines_ =
      !kMultipliesRowPairs && !work_.sums && !short_sums_ && !matrix_sums_ && count_ == kTilePanels;
  Index ahead_step_;
  Dequantizer dequantize_[kTileVectors];
  const TileSums* sums_;
  TileSums tile_[kTileRows];
};

}  // namespace
}  // namespace qcompile
