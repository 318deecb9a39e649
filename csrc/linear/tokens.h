// The input of a linear step: norm, rotation and rounding in one pass over each row.
#pragma once

#include "linear/grouped_panels.h"
#include "linear/int8_panels.h"
#include "rows/norm.h"

namespace qcompile {
namespace {

Index panel_count(const Branch& branch) { return ceil_div(branch.output.width, kPanelWidth); }

// A block of tokens as rows of codes. A wide token's remainder follows it as a second row.
class QuantizedTokens {
 public:
  struct Token {
    float step;  // Only int8 weights have one step to a token.
    bool wide;
  };

  // As many whole tokens as fit in one tile.
  struct Group {
    Range tokens;
    Index first_row;
    Index rows;
  };

  QuantizedTokens(const LinearStep& step, const Frame& frame, Index capacity, Workspace& workspace)
      : depth(weight_depth(step.input.width)),
        grouped(step.format.codes == Codes::int8
                    ? std::nullopt
                    : std::make_optional<GroupedLayout>(step.format, depth)),
        // An odd number of lines per row spreads a tile's rows over the cache's sets.
        stride((ceil_div(grouped ? grouped->row_size() : depth, kLine) | 1) * kLine),
        codes(workspace.take<char>(2 * capacity * stride)),
        tokens(workspace.take<Token>(capacity)),
        groups(workspace.take<Group>(capacity)),
        step_(step),
        frame_(frame),
        values_(workspace.take<float>(2 * depth)) {
    if (step.norm) normalize_.emplace(*step.norm, step.input.width, frame, workspace);
  }

  void quantize(Range range, bool store_normed) {
    first_token = range.begin;
    group_count = 0;
    Index row = 0;
    for (Index t = 0; t < range.size(); ++t) {
      if (t + 2 < range.size()) prefetch_token(range.begin + t + 2, store_normed);
      const float* values = read_token(range.begin + t, store_normed);
      char* const to = codes + row * stride;
      tokens[t] = grouped ? round_grouped(values, to) : round_int8(values, to);
      const Index rows = tokens[t].wide ? 2 : 1;
      if (t == 0 || groups[group_count - 1].rows + rows > kTileRows)
        groups[group_count++] = {{t, t}, row, 0};
      groups[group_count - 1].tokens.end += 1;
      groups[group_count - 1].rows += rows;
      row += rows;
    }
  }

  const Index depth;
  const std::optional<GroupedLayout> grouped;
  const Index stride;
  char* const codes;
  Token* const tokens;
  Group* const groups;
  Index first_token = 0;
  Index group_count = 0;

 private:
  void prefetch_token(Index token, bool store_normed) const {
    frame_.row(step_.input, token).prefetch();
    if (store_normed) frame_.row(*step_.normed, token).prefetch();
  }

  // Gives `depth` floats.
  const float* read_token(Index token, bool store_normed) const {
    const Row input = frame_.row(step_.input, token);
    if (!normalize_ && input.type == Type::float32 && input.size == depth)
      return reinterpret_cast<const float*>(input.data);
    input.copy_to(values_, depth);
    if (normalize_) (*normalize_)(values_);
    if (store_normed) frame_.row(*step_.normed, token).copy_from(values_);
    return values_;
  }

  Token round_int8(const float* values, char* to) const {
    const Spread spread = rotate(values, values_, depth);
    const float step = step_for(spread.peak, Int8::kLargest);
    const bool wide = !(spread.peak < step_.wide_peak * std::sqrt(spread.mean_square));
    round_left(values_, depth, step, to);
    if (wide) round_remainder(values_, depth, step, to + stride);
    return {step, wide};
  }

  Token round_grouped(const float* values, char* to) const {
    float* const arranged = values_ + depth;
    if (step_.format.rotated) {
      rotate(values, arranged, depth);
    } else {
      std::copy_n(values, depth, arranged);
      if (step_.format.ordered) reorder(values, arranged);
    }
    return with_grouped_codes(step_.format.codes, [&](auto code) -> Token {
      using Left = typename decltype(code)::Left;
      if (step_.wide_peak != 0) {
        round_spans<Left, false>(*grouped, arranged, to);
        return {1, false};
      }
      const bool wide = Left::kSize < 4;
      for (int row = 0; row <= wide; ++row)
        round_spans<Left, true>(*grouped, arranged, to + row * stride);
      return {1, wide};
    });
  }

  // The order lies in the caller's bytes, so it cannot be trusted to stay within the row.
  void reorder(const float* values, float* to) const {
    const Branch& first = step_.branches.front();
    const char* order =
        frame_.address(first.product.panels) + panel_count(first) * grouped->panel_size;
    for (Index i = 0; i < step_.input.width; ++i)
      to[i] = values[std::min<Index>(read<std::uint32_t>(order + 4 * i), depth - 1)];
  }

  const LinearStep& step_;
  const Frame& frame_;
  float* const values_;
  std::optional<Normalizer> normalize_;
};

}  // namespace
}  // namespace qcompile
