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

// Whether int8 scores repay rounding both sides. Without VNNI they are only a third faster.
constexpr bool rounding_pays([[maybe_unused]] Index keys, [[maybe_unused]] Index depth) {
#ifdef QCOMPILE_HAS_SHORT_SUMS
  return keys * depth > 12288;
#else
  return true;
#endif
}

// Panels are packed one by one, so that those which no query sees cost nothing.
class KeyPanels {
 public:
  struct Query {
    bool rounded;
    float factor;  // What the query's sums still need.
  };

  KeyPanels(const Attention& step, Index keys, Index depth, Workspace& workspace)
      : rounds(step.quantized && rounding_pays(keys, depth)),
        step_(step),
        depth_(depth),
        panels_(keys / kPanelWidth),
        rows_(workspace.take<float>(keys * depth)),
        grains_(workspace.take<float>(keys)),
        codes_(workspace.take<char>(panels_ * int8_panel_size(depth))),
        floats_(workspace.take<char>(panels_ * float_panel_size())),
        has_floats_(workspace.take<bool>(panels_)) {}

  const bool rounds;

  // To be filled, a panel at a time, before `pack`.
  float* row(Index key) const { return rows_ + key * depth_; }

  void clear() {
    coarsest_ = 0;
    std::fill_n(has_floats_, panels_, false);
  }

  // Takes the panel that starts at `key`.
  void pack(Index key) {
    if (!rounds) return;
    const auto spreads =
        pack_int8_panel(row(key), depth_, codes_ + key / kPanelWidth * int8_panel_size(depth_));
    for (int i = 0; i < kPanelWidth; ++i) {
      grains_[key + i] = grain_of(spreads[i]);
      coarsest_ = std::max(coarsest_, grains_[key + i]);
    }
  }

  // Brings `values` into the keys' basis. If the query can be rounded, also fills `codes`. The
  // keys that it sees must be packed.
  QCOMPILE_INLINE Query prepare(float* values, const MaskRow& mask, char* codes) const {
    float factor = step_.scale;
    if (rounds) {
      const Spread spread = rotate(values, values, depth_);
      factor /= rotation_block(depth_);
      if (!is_noisy(grain_of(spread) * factor * factor, mask)) {
        const float step = step_for(spread.peak, Int8::kLargest);
        round_left(values, depth_, step, codes);
        return {true, step * step_.scale};
      }
    }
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
    for (Index panel = keys.begin / kPanelWidth; panel * kPanelWidth < keys.end; ++panel) {
      if (!std::exchange(has_floats_[panel], true))
        set_columns(floats_ + panel * size, row(panel * kPanelWidth), 4 * depth_, depth_);
    }
    multiply_across<Float32Dot, Mode::plain>(
        rows, keys.size() / kPanelWidth,
        {values, 4 * depth_, floats_ + keys.begin / kPanelWidth * size, size, depth_, sums,
         stride});
  }

  // Gives `body` the function that turns a vector of a query's sums into scores.
  template <class Body>
  QCOMPILE_INLINE float with_scores(Query query, Body body) const {
    const float factor = query.factor;
    if (!query.rounded)
      return body([factor](const float* sums, Index) { return read<Floats>(sums) * factor; });
    return body([factor, panels = codes_, depth = depth_](const float* sums, Index key) {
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

  // With every key lowered, softmax weighs the highest against each other, so those count.
  bool sees_coarser(float grain, const MaskRow& mask) const {
    for (const float floor : {kMasked, kNegligible, -kInfinity}) {
      Ints seen = {}, coarser = {};
      for (Index key = 0; key < mask.end; key += kLanes) {
        const Ints visible = mask.above(floor, key);
        seen |= visible;
        coarser |= visible & (read<Floats>(grains_ + key) > grain);
      }
      if (any(seen)) return any(coarser);
    }
    return false;
  }

  const Attention& step_;
  const Index depth_;
  const Index panels_;
  float* const rows_;
  float* const grains_;
  char* const codes_;
  char* const floats_;
  bool* const has_floats_;
  float coarsest_ = 0;
};

}  // namespace
}  // namespace qcompile
