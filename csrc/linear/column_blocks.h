// Up to one tile's width of a weight's columns, multiplied by one group of tokens at a time.
//
// Each group also fetches its share of the block at `ahead`, so that memory is read at an even pace
// while the products run.
#pragma once

#include "linear/tokens.h"

namespace qcompile {
namespace {

using TileRow = Batch<kTileVectors>;

QCOMPILE_INLINE TileRow bias_of(const Product& product, Range panels, const Frame& frame) {
  return TileRow::of([&](int v) {
    const Index column = panels.begin * kPanelWidth + v * kLanes;
    return product.bias ? frame.vector(*product.bias).at(column) : Floats{};
  });
}

// Adds one token's product along a weight's float directions.
QCOMPILE_INLINE TileRow add_directions(const TileRow& rounded,
                                       const QuantizedTokens::Version& input, Index token,
                                       Range panels) {
  return TileRow::of([&](int v) {
    Floats sum = rounded[v];
    const Index column = panels.begin * kPanelWidth + v * kLanes;
    const int count = v < panels.size() * kPanelVectors ? input.conditioning.directions() : 0;
    for (int k = 0; k < count; ++k)
      sum = fma(read<Floats>(input.conditioning.loadings(k, column)), splat(input.along[token][k]),
                sum);
    return sum;
  });
}

// The products fetch only a panel's codes. Its scales lie after them, but are needed first.
QCOMPILE_INLINE void prefetch_tails(const char* panels, Index codes_size, Index panel_size) {
  for (Index p = 0; p < kTilePanels; ++p) {
    for (Index i = codes_size; i < panel_size; i += kLine)
      __builtin_prefetch(panels + p * panel_size + i, 0, 2);
  }
}

class Int8Block {
 public:
  QCOMPILE_INLINE Int8Block(const Product& product, Range panels, const char* ahead,
                            const QuantizedTokens& input, const char* codes, const Frame& frame)
      : input_(input),
        codes_(codes),
        count_(panels.size()),
        panels_(frame.address(product.weight) + panels.begin * int8_panel_size(input.depth)),
        ahead_(ahead),
        ahead_step_(ceil_div(kLine, input.group_count)),
        bias_(bias_of(product, panels, frame)),
        short_sums_(input.version_for(product).quads, panels_, ahead) {
    for (Index v = 0; v < kTileVectors; ++v) {
      dequantize_[v] = v < count_ * kPanelVectors
                           ? Dequantizer::at(panels_, input.depth, v * kLanes)
                           : Dequantizer{};
    }
    prefetch_tails(ahead, input.depth * kPanelWidth, int8_panel_size(input.depth));
  }

  QCOMPILE_INLINE void multiply_group(Index index) {
    const auto& group = input_.groups[index];
    if (short_sums_) return short_sums_.finish(group.first_row, group.rows, sums_);
    const Index size = int8_panel_size(input_.depth), words = input_.depth / 4;
    multiply<Int8Dot, Mode::stream>(
        group.rows, count_,
        {codes_ + group.first_row * input_.stride, input_.stride, panels_, size, words, sums_,
         sizeof sums_[0], ahead_ + index * ahead_step_ * words, ahead_step_});
  }

  QCOMPILE_INLINE TileRow result(Index row, QuantizedTokens::Token token) const {
    TileRow sums = TileRow::of([&](int v) { return dequantize_[v](&sums_[row][v]); });
    if (token.wide) {
      sums = TileRow::of([&](int v) {
        return fma(dequantize_[v](&sums_[row + 1][v]), splat(1 / kRemainderSteps), sums[v]);
      });
    }
    return TileRow::of([&](int v) { return fma(sums[v], splat(token.step), bias_[v]); });
  }

 private:
  const QuantizedTokens& input_;
  const char* const codes_;
  const Index count_;
  const char* const panels_;
  const char* const ahead_;
  const Index ahead_step_;
  const TileRow bias_;
  const ShortSums short_sums_;
  Dequantizer dequantize_[kTileVectors];
  Ints sums_[kTileRows][kTileVectors];
};

class GroupedBlock {
 public:
  GroupedBlock(const Product& product, Range panels, const char* ahead,
               const QuantizedTokens& input, const char* codes, const Frame& frame)
      : input_(input),
        codes_(codes),
        layout_(*input.grouped),
        count_(panels.size()),
        panels_(frame.address(product.weight) + panels.begin * layout_.panel_size),
        ahead_(ahead),
        ahead_step_(ceil_div(kLine, input.group_count)),
        bias_(bias_of(product, panels, frame)),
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
                     {layout_, codes_ + group.first_row * input_.stride, input_.stride, panels_,
                      decoded_, scales_, index == 0, totals_, ahead, ahead_step_},
                     EachTileShape{});
  }

  QCOMPILE_INLINE TileRow result(Index row, QuantizedTokens::Token token) const {
    return TileRow::of([&](int v) {
      return (token.wide ? totals_[row][v] + totals_[row + 1][v] : totals_[row][v]) + bias_[v];
    });
  }

 private:
  Index lines() const { return layout_.codes_size / kLine; }

  Workspace workspace_;
  const QuantizedTokens& input_;
  const char* const codes_;
  const GroupedLayout& layout_;
  const Index count_;
  const char* const panels_;
  const char* const ahead_;
  const Index ahead_step_;
  const TileRow bias_;
  GroupScale* const scales_;
  const Ints* decoded_ = nullptr;
  Floats totals_[kTileRows][kTileVectors];
};

}  // namespace
}  // namespace qcompile
