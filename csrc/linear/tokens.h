// The input of a linear step: norm, rotation and rounding in one pass over each row.
#pragma once

#include "convolution/rotated_pixels.h"
#include "linear/grouped_panels.h"
#include "linear/int8_panels.h"
#include "linear/matrix_sums.h"
#include "linear/short_sums.h"
#include "rows/norm.h"

namespace qcompile {
namespace {

Index panel_count(const Branch& branch) { return ceil_div(branch.outputs, kPanelWidth); }

template <class Body>
void for_each_product(const Linear& step, Body body) {
  for (const Branch& branch : step.branches) {
    body(branch.product, panel_count(branch));
    if (branch.gate) body(*branch.gate, panel_count(branch));
  }
}

Index panel_size_of(const Linear& step) {
  const Index depth = weight_depth(step.inputs);
  return step.format.codes == Codes::int8 ? int8_panel_size(depth)
                                          : GroupedLayout(step.format, depth).panel_size;
}

// A block of tokens as rows of codes. A wide token's remainder follows it as a second row.
class QuantizedTokens {
 public:
  struct Token {
    float step;  // Only int8 weights have one step to a token.
    bool wide;
  };

  // The tokens as some of the products need them. Those without conditioning share one version. A
  // token has the same rows in each, so that a product and its gate go through the same tiles.
  struct Version {
    const Product* product;
    Conditioning conditioning;
    char* codes;
    Token* tokens;
    float (*along)[kMostDirections];
    RowQuads quads;
  };

  // As many whole tokens as fit in one tile.
  struct Group {
    Range tokens;
    Index first_row;
    Index rows;
  };

  QuantizedTokens(const Linear& step, const Frame& frame, Index capacity, Workspace& workspace)
      : depth(weight_depth(step.inputs)),
        grouped(step.format.codes == Codes::int8
                    ? std::nullopt
                    : std::make_optional<GroupedLayout>(step.format, depth)),
        panel_size(panel_size_of(step)),
        // An odd number of lines per row spreads a tile's rows over the cache's sets.
        stride((ceil_div(grouped ? grouped->row_size() : depth, kLine) | 1) * kLine),
        row_counts(workspace.take<char>(capacity)),
        groups(workspace.take<Group>(capacity)),
        wanted(step.wanted, frame, workspace),
        step_(step),
        frame_(frame),
        values_(workspace.take<float>(2 * depth)),
        arranged_(values_ + depth),
        versions_(workspace.take<Version>(2 * step.branches.size())) {
    for_each_product(step, [&](const Product& product, Index panels) {
      const char* const header = frame.address(product.weight) + panels * panel_size;
      const auto conditioning =
          step.format.conditioned ? Conditioning(header, depth, panels) : Conditioning();
      has_directions |= conditioning.directions() > 0;
      if (!conditioning && shared_) return;
      if (!conditioning) shared_ = versions_ + version_count_;
      versions_[version_count_++] = {
          &product,
          conditioning,
          workspace.take<char>(round_up(2 * capacity, kMatrixRows) * stride),
          workspace.take<Token>(capacity),
          workspace.take<float[kMostDirections]>(capacity),
          grouped ? RowQuads() : RowQuads(2 * capacity, depth, panels, workspace)};
    });
    if (step.norm) normalize_.emplace(*step.norm, step.inputs, frame, workspace);
    if (step.patches) patches_.emplace(*step.patches, step.input, frame);
    if (patches_ && !grouped && version_count_ == 1 && shared_ && RotatedPixels::suits(*patches_))
      pixels_.emplace(*patches_, workspace);
  }

  void quantize(Range range, bool store_normed) {
    first_token = range.begin;
    group_count = 0;
    Index row = 0;
    for (Index t = 0; t < range.size(); ++t) {
      if (t + 2 < range.size()) prefetch_token(wanted[range.begin + t + 2], store_normed);
      const bool wide = round_versions(wanted[range.begin + t], store_normed, t, row);
      const Index rows = row_counts[t] = wide ? 2 : 1;
      if (t == 0 || groups[group_count - 1].rows + rows > kTileRows)
        groups[group_count++] = {{t, t}, row, 0};
      groups[group_count - 1].tokens.end += 1;
      groups[group_count - 1].rows += rows;
      row += rows;
    }
    row_count = row;
    for (Index v = 0; v < version_count_; ++v)
      versions_[v].quads.arrange(versions_[v].codes, stride, row);
  }

  const Version& version_for(const Product& product) const {
    for (Index v = 0; v < version_count_; ++v) {
      if (versions_[v].product == &product) return versions_[v];
    }
    return *shared_;
  }

  const Index depth;
  const std::optional<GroupedLayout> grouped;
  const Index panel_size;
  const Index stride;
  char* const row_counts;
  Group* const groups;
  const WantedRows wanted;  // Each token's row in the step's matrices.
  bool has_directions = false;
  Index first_token = 0;
  Index group_count = 0;
  Index row_count = 0;

 private:
  void prefetch_token(Index token, bool store_normed) const {
    if (patches_) return;
    frame_.row(step_.input, token).prefetch();
    if (store_normed) frame_.row(*step_.normed, token).prefetch();
  }

  // Gives `depth` floats.
  const float* read_token(Index token, bool store_normed) const {
    if (patches_) return patches_->read(token, {0, patches_->channels()}, depth, values_);
    const Row input = frame_.row(step_.input, token);
    if (!normalize_ && input.type == Type::float32 && input.size == depth)
      return reinterpret_cast<const float*>(input.data);
    input.copy_to(values_, depth);
    if (normalize_) (*normalize_)(values_);
    if (store_normed) frame_.row(*step_.normed, token).copy_from(values_);
    return values_;
  }

  // Returns whether the token is wide.
  bool round_versions(Index source, bool store_normed, Index token, Index row) const {
    if (pixels_) {
      const auto runs = [&](auto body) { pixels_->for_each_run(body); };
      char* const to = shared_->codes + row * stride;
      return (shared_->tokens[token] = round_rotated(pixels_->select(source), runs, to)).wide;
    }
    const float* values = read_token(source, store_normed);
    bool wide = false;
    for (Index v = 0; v < version_count_; ++v) wide |= round(values, versions_[v], token, row).wide;
    return wide;
  }

  Token round(const float* values, const Version& version, Index token, Index row) const {
    if (version.conditioning) {
      version.conditioning.split(values, arranged_, version.along[token]);
      values = arranged_;
    }
    char* const to = version.codes + row * stride;
    return version.tokens[token] = grouped ? round_grouped(values, to) : round_int8(values, to);
  }

  Token round_int8(const float* values, char* to) const {
    const auto whole = [&](auto body) { body(arranged_, 0, depth); };
    return round_rotated(rotate(values, arranged_, depth), whole, to);
  }

  // `runs` calls its argument with each run of the values, its place and its length.
  template <class Runs>
  QCOMPILE_INLINE Token round_rotated(Spread spread, Runs runs, char* to) const {
    const float step = step_for(spread.peak, Int8::kLargest);
    const bool wide = !(spread.peak < step_.wide_peak * std::sqrt(spread.mean_square));
    runs([&](const float* values, Index first, Index count) {
      round_left(values, count, step, to + first);
      if (wide) round_remainder(values, count, step, to + stride + first);
    });
    return {step, wide};
  }

  Token round_grouped(const float* values, char* to) const {
    if (step_.format.codes == Codes::nf4) {
      std::memcpy(to, values, depth * sizeof(float));
      return {1, false};
    }
    if (step_.format.rotated) {
      rotate(values, arranged_, depth);
    } else if (values != arranged_) {
      std::copy_n(values, depth, arranged_);
      if (step_.format.ordered) reorder(values, arranged_);
    }
    return with_grouped_codes(step_.format.codes, [&](auto code) -> Token {
      using Left = typename decltype(code)::Left;
      if (step_.wide_peak != 0) {
        round_spans<Left, false>(*grouped, arranged_, to);
        return {1, false};
      }
      const bool wide = Left::kSize < 4;
      for (int row = 0; row <= wide; ++row)
        round_spans<Left, true>(*grouped, arranged_, to + row * stride);
      return {1, wide};
    });
  }

  // The order lies in the caller's bytes, so it cannot be trusted to stay within the row.
  void reorder(const float* values, float* to) const {
    const Branch& first = step_.branches.front();
    const char* order =
        frame_.address(first.product.weight) + panel_count(first) * grouped->panel_size;
    for (Index i = 0; i < step_.inputs; ++i)
      to[i] = values[std::min<Index>(read<std::uint32_t>(order + 4 * i), depth - 1)];
  }

  const Linear& step_;
  const Frame& frame_;
  float* const values_;
  float* const arranged_;
  Version* const versions_;
  Index version_count_ = 0;
  const Version* shared_ = nullptr;
  std::optional<Normalizer> normalize_;
  std::optional<PatchReader> patches_;
  std::optional<RotatedPixels> pixels_;
};

}  // namespace
}  // namespace qcompile
