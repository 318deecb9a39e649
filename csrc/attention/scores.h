// One head's keys as the right operand of the product that gives scores.
//
// Softmax needs a score to within a fixed amount, however large the score is. So a query is
// multiplied in int8 only if the noise that rounding puts on its scores is small, and else in
// float. The choice reads nothing but that query and the keys that it sees.
#pragma once

#include "attention/mask.h"
#include "linear/int8_panels.h"

namespace qcompile {
namespace {

// The standard deviation of a score's error, and so the relative error of its weight. Most
// queries of most models have 0.02 to 0.04, and keys with a large common offset give 1 or more.
constexpr float kTolerableNoise = 0.06f;

class KeyPanels {
 public:
  struct Query {
    bool rounded;
    float factor;  // What the query's sums still need.
  };

  KeyPanels(const Attention& step, Index keys, Index depth, Workspace& workspace)
      : step_(step),
        depth_(depth),
        rows_(workspace.take<float>(keys * depth)),
        grains_(workspace.take<float>(keys)),
        codes_(workspace.take<char>(keys / kPanelWidth * int8_panel_size(depth))),
        floats_(workspace.take<char>(keys / kPanelWidth * float_panel_size())) {}

  // To be filled, in whole panels, before `pack`.
  float* row(Index key) const { return rows_ + key * depth_; }

  void pack(Index count) {
    count_ = count;
    has_floats_ = false;
    coarsest_ = 0;
    for (Index key = 0; step_.quantized && key < count; key += kPanelWidth) {
      const auto spreads =
          pack_int8_panel(row(key), depth_, codes_ + key / kPanelWidth * int8_panel_size(depth_));
      for (int i = 0; i < kPanelWidth; ++i) {
        grains_[key + i] = grain_of(spreads[i]);
        coarsest_ = std::max(coarsest_, grains_[key + i]);
      }
    }
  }

  // Brings `values` into the keys' basis. If the query can be rounded, also fills `codes`.
  QCOMPILE_INLINE Query prepare(float* values, const MaskRow& mask, char* codes) {
    float factor = step_.scale;
    if (step_.quantized) {
      const Spread spread = rotate(values, values, depth_);
      factor /= rotation_block(depth_);
      if (!is_noisy(grain_of(spread) * factor * factor, mask)) {
        const float step = step_for(spread.peak, Int8::kLargest);
        round_left(values, depth_, step, codes);
        return {true, step * step_.scale};
      }
    }
    if (!std::exchange(has_floats_, true)) pack_floats();
    return {false, factor};
  }

  // Multiplies up to kTileRows consecutive queries, as `prepare` left them, by whole panels.
  QCOMPILE_INLINE void multiply_codes(const char* codes, Index rows, Range keys, void* sums,
                                      Index stride) const {
    const Index size = int8_panel_size(depth_);
    multiply_across<Int8Dot, Mode::plain>(
        rows, keys.size() / kPanelWidth,
        {codes, depth_, codes_ + keys.begin / kPanelWidth * size, size, depth_ / 4, sums, stride});
  }

  QCOMPILE_INLINE void multiply_floats(const float* values, Index rows, Range keys, void* sums,
                                       Index stride) const {
    const Index size = float_panel_size();
    multiply_across<Float32Dot, Mode::plain>(
        rows, keys.size() / kPanelWidth,
        {values, 4 * depth_, floats_ + keys.begin / kPanelWidth * size, size, depth_, sums,
         stride});
  }

  // Gives `body` the function that turns a vector of a query's sums into scores.
  template <class Body>
  QCOMPILE_INLINE void with_scores(Query query, Body body) const {
    const float factor = query.factor;
    if (!query.rounded)
      return body([factor](const float* sums, Index) { return read<Floats>(sums) * factor; });
    body([factor, panels = codes_, depth = depth_](const float* sums, Index key) {
      return Dequantizer::at(panels, depth, key)(sums) * factor;
    });
  }

 private:
  Index float_panel_size() const { return (depth_ + 1) * kLine; }

  // Each side's rounding error meets the other side's values. The two terms are about equal, so
  // the variance of a sum is depth / (6 * 127^2) times the product of the two sides' grains.
  static float grain_of(Spread spread) { return spread.peak * std::sqrt(spread.mean_square); }

  QCOMPILE_INLINE bool is_noisy(float grain, const MaskRow& mask) const {
    constexpr float kLimit =
        6 * Int8::kLargest * Int8::kLargest * kTolerableNoise * kTolerableNoise;
    const float tolerable = kLimit / (grain * depth_);
    return coarsest_ > tolerable && sees_coarser(tolerable, mask);
  }

  // With every key lowered, softmax weighs them against each other, so all of them count.
  bool sees_coarser(float grain, const MaskRow& mask) const {
    Ints seen = {}, coarser = {};
    for (Index key = 0; key < mask.end; key += kLanes) {
      const Ints visible = mask.above(kMasked, key);
      seen |= visible;
      coarser |= visible & (read<Floats>(grains_ + key) > grain);
    }
    return any(coarser) || !any(seen);
  }

  void pack_floats() {
    for (Index key = 0; key < round_up(count_, kPanelWidth); ++key) {
      set_column(floats_ + key / kPanelWidth * float_panel_size(), key % kPanelWidth, row(key),
                 depth_);
    }
  }

  const Attention& step_;
  const Index depth_;
  float* const rows_;
  float* const grains_;
  char* const codes_;
  char* const floats_;
  Index count_ = 0;
  float coarsest_ = 0;
  bool has_floats_ = false;
};

}  // namespace
}  // namespace qcompile
