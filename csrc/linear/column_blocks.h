// Up to one tile's width of a weight's columns, multiplied by one group of tokens at a time.
//
// Each group also fetches its share of the block at `ahead`, so that memory is read at an even pace
// while the products run.
#pragma once

#include "linear/tokens.h"

namespace qcompile {
namespace {

using TileRow = Batch<kTileVectors>;

// The part of a result that is not rounded: the bias, and the product along the float directions.
class FloatPart {
 public:
  FloatPart(const Product& product, Range panels, const QuantizedTokens::Version& input,
            const Frame& frame)
      : along_(input.along), count_(input.conditioning.directions()) {
    const Range columns{panels.begin * kPanelWidth, panels.end * kPanelWidth};
    bias_ = TileRow::of([&](int v) {
      return product.bias ? frame.parameter(*product.bias).at(columns.begin + v * kLanes)
                          : Floats{};
    });
    for (int k = 0; k < count_; ++k) {
      loadings_[k] = TileRow::of([&](int v) {
        const Index column = columns.begin + v * kLanes;
        return column < columns.end ? read<Floats>(input.conditioning.loadings(k, column))
                                    : Floats{};
      });
    }
  }

  QCOMPILE_INLINE TileRow operator[](Index token) const {
    TileRow sums = bias_;
    for (int k = 0; __builtin_expect(k < count_, 0); ++k)
      sums = TileRow::of(
          [&](int v) { return fma(loadings_[k][v], splat(along_[token][k]), sums[v]); });
    return sums;
  }

 private:
  const float (*const along_)[kMostDirections];
  const int count_;
  TileRow bias_;
  TileRow loadings_[kMostDirections];
};

// The products fetch only a panel's codes. Its scales lie after them, but are needed first.
QCOMPILE_INLINE void prefetch_tails(const char* panels, Index codes_size, Index panel_size) {
  for (Index p = 0; p < kTilePanels; ++p) {
    for (Index i = codes_size; i < panel_size; i += kLine)
      __builtin_prefetch(panels + p * panel_size + i, 0, 2);
  }
}

class Int8Block {
 public:
  Int8Block(const Product& product, Range panels, const char* ahead, const QuantizedTokens& input,
            const Frame& frame)
      : input_(input),
        version_(input.version_for(product)),
        count_(panels.size()),
        panels_(frame.address(product.panels) + panels.begin * int8_panel_size(input.depth)),
        ahead_(ahead),
        ahead_step_(ceil_div(kLine, input.group_count)),
        float_part_(product, panels, version_, frame) {
    for (Index v = 0; v < kTileVectors; ++v) {
      dequantize_[v] = v < count_ * kPanelVectors
                           ? Dequantizer::at(panels_, input.depth, v * kLanes)
                           : Dequantizer{};
    }
    prefetch_tails(ahead, input.depth * kPanelWidth, int8_panel_size(input.depth));
  }

  QCOMPILE_INLINE void multiply_group(Index index) {
    const auto& group = input_.groups[index];
    const Index size = int8_panel_size(input_.depth), words = input_.depth / 4;
    multiply<Int8Dot, Mode::stream>(
        group.rows, count_,
        {version_.codes + group.first_row * input_.stride, input_.stride, panels_, size, words,
         sums_, sizeof sums_[0], ahead_ + index * ahead_step_ * words, ahead_step_});
  }

  QCOMPILE_INLINE TileRow result(Index row, Index index) const {
    const auto token = version_.tokens[index];
    const TileRow exact = float_part_[index];
    TileRow sums = TileRow::of([&](int v) { return dequantize_[v](&sums_[row][v]); });
    if (token.wide) {
      sums = TileRow::of([&](int v) {
        return fma(dequantize_[v](&sums_[row + 1][v]), splat(1 / kRemainderSteps), sums[v]);
      });
    }
    return TileRow::of([&](int v) { return fma(sums[v], splat(token.step), exact[v]); });
  }

 private:
  const QuantizedTokens& input_;
  const QuantizedTokens::Version version_;
  const Index count_;
  const char* const panels_;
  const char* const ahead_;
  const Index ahead_step_;
  const FloatPart float_part_;
  Dequantizer dequantize_[kTileVectors];
  Ints sums_[kTileRows][kTileVectors];
};

class GroupedBlock {
 public:
  GroupedBlock(const Product& product, Range panels, const char* ahead,
               const QuantizedTokens& input, const Frame& frame)
      : input_(input),
        version_(input.version_for(product)),
        layout_(*input.grouped),
        count_(panels.size()),
        panels_(frame.address(product.panels) + panels.begin * layout_.panel_size),
        ahead_(ahead),
        ahead_step_(ceil_div(kLine, input.group_count)),
        float_part_(product, panels, version_, frame),
        scales_(workspace_.take<GroupScale>(layout_.groups * kTileVectors)) {
    prefetch_tails(ahead, layout_.codes_size, layout_.panel_size);
    // A pass of its own repays only several tiles, each of which it saves a fifth of its time.
    if (layout_.is_fp8() && input.group_count > 3) {
      Ints* const memory = workspace_.take<Ints>(lines() * Fp8Codes::kParts * kTileVectors);
      decoded_ = decode_fp8_panels(layout_, panels_, count_, memory);
    }
  }

  QCOMPILE_INLINE void multiply_group(Index index) {
    const auto& group = input_.groups[index];
    const char* ahead = ahead_ + index * ahead_step_ * lines();
    multiply_grouped(group.rows, count_,
                     {layout_, version_.codes + group.first_row * input_.stride, input_.stride,
                      panels_, decoded_, scales_, index == 0, totals_, ahead, ahead_step_},
                     EachTileShape{});
  }

  QCOMPILE_INLINE TileRow result(Index row, Index index) const {
    const auto token = version_.tokens[index];
    const TileRow exact = float_part_[index];
    return TileRow::of([&](int v) {
      return (token.wide ? totals_[row][v] + totals_[row + 1][v] : totals_[row][v]) + exact[v];
    });
  }

 private:
  Index lines() const { return layout_.codes_size / kLine; }

  Workspace workspace_;
  const QuantizedTokens& input_;
  const QuantizedTokens::Version version_;
  const GroupedLayout& layout_;
  const Index count_;
  const char* const panels_;
  const char* const ahead_;
  const Index ahead_step_;
  const FloatPart float_part_;
  GroupScale* const scales_;
  const Ints* decoded_ = nullptr;
  Floats totals_[kTileRows][kTileVectors];
};

}  // namespace
}  // namespace qcompile
