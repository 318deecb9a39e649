// The input of a linear step: norm, rotation and rounding, a few tokens at a time.
#pragma once

#include "convolution/rotated_pixels.h"
#include "linear/matrix_sums.h"
#include "linear/nested_panels.h"
#include "linear/short_sums.h"
#include "linear/spans.h"
#include "linear/token_reader.h"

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
    float step;  // One, unless the weights are int8 or nested.
    bool wide;
  };

  // The tokens as some of the products need them. Those without conditioning share one version. A
  // token has the same rows in each, so that a product and its gate go through the same tiles.
  struct Version {
    const Product* product;
    Conditioning conditioning;
    const float* factors;  // The balance times the rotation's signs, if there is one.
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

  QuantizedTokens(const Linear& step, const Frame& frame, Index capacity, bool widens,
                  Workspace& workspace)
      : depth(weight_depth(step.inputs)),
        widened(widens ? std::make_optional<GroupedLayout>(step.format, depth) : std::nullopt),
        grouped(step.format.codes == Codes::int8 || widens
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
        batch_(has_spans() ? 1 : batch_rows(depth)),
        reader_(step, frame, batch_, workspace),
        versions_(workspace.take<Version>(2 * step.branches.size())) {
    for_each_product(step, [&](const Product& product, Index panels) {
      const char* const header = frame.address(product.weight) + panels * panel_size;
      const auto conditioning =
          step.format.conditioned ? Conditioning(header, depth, panels) : Conditioning();
      if (!conditioning && shared_) return;
      if (!conditioning) shared_ = versions_ + version_count_;
      versions_[version_count_++] = {
          &product,
          conditioning,
          conditioning ? factors_of(conditioning, workspace) : nullptr,
          workspace.take<char>(round_up(2 * capacity, kMatrixRows) * stride),
          workspace.take<Token>(capacity),
          workspace.take<float[kMostDirections]>(capacity),
          grouped ? RowQuads() : RowQuads(2 * capacity, depth, panels, workspace)};
    });
    rotated_ = workspace.take<float>(version_count_ * batch_ * depth);
    pending_ = workspace.take<Pending>(version_count_ * batch_);
    const auto& patches = reader_.patches;
    if (patches && step.format.codes == Codes::int8 && version_count_ == 1 && shared_ &&
        RotatedPixels::suits(*patches))
      pixels_.emplace(*patches, workspace);
  }

  void quantize(Range range, bool store_normed) {
    first_token = range.begin;
    group_count = row_count = 0;
    for (Index t = 0; pixels_ && t < range.size(); ++t) round_patch(t);
    for (Index first = 0; !pixels_ && first < range.size(); first += batch_) {
      const Index count = std::min(batch_, range.size() - first);
      Index rows[kMostBatchRows];
      Row ahead[kMostBatchRows];
      for (Index t = 0, token = range.begin + first; t < count; ++t, ++token) {
        const Index later = token + std::max<Index>(batch_, 2);
        rows[t] = wanted[token];
        ahead[t] = later < range.end ? reader_.approach(wanted[later], store_normed) : Row{};
      }
      const float* values[kMostBatchRows];
      reader_.read(rows, count, store_normed, values);
      if (has_spans()) {
        ahead->prefetch();
        round_grouped(*values, first);
      } else {
        round_int8(values, ahead, {first, first + count});
      }
    }
    for (Index v = 0; v < version_count_; ++v)
      versions_[v].quads.arrange(versions_[v].codes, stride, row_count);
  }

  const Version& version_for(const Product& product) const {
    for (Index v = 0; v < version_count_; ++v) {
      if (versions_[v].product == &product) return versions_[v];
    }
    return *shared_;
  }

  const Index depth;
  const std::optional<GroupedLayout> widened;  // Of weights that are made int8 for these tokens.
  const std::optional<GroupedLayout> grouped;  // Of weights that are multiplied group by group.
  const Index panel_size;
  const Index stride;
  char* const row_counts;
  Group* const groups;
  const WantedRows wanted;  // Each token's row in the step's matrices.
  Index first_token = 0;
  Index group_count = 0;
  Index row_count = 0;

 private:
  // How a rotated token is to be rounded.
  struct Rounding {
    Token token;
    float inverse;
  };

  struct Pending {
    Extent extent;
    Rounding rounding;
  };

  // Whether a token has a step for each span of channels, and not one for all.
  bool has_spans() const { return grouped && !step_.format.nested; }

  const float* factors_of(const Conditioning& conditioning, Workspace& workspace) const {
    float* const factors = workspace.take<float>(depth);
    const Index last = rotation_block(depth) - 1;
    for (Index i = 0; i < depth; i += kLanes) {
      const Floats signs = step_.format.rotated ? read<Floats>(&kSigns[i & last]) : splat(1.f);
      write(factors + i, conditioning.balance(i) * signs);
    }
    return factors;
  }

  // Gives the next token its rows.
  QCOMPILE_INLINE void add_token(Index token, bool wide) {
    const Index rows = row_counts[token] = wide ? 2 : 1;
    if (token == 0 || groups[group_count - 1].rows + rows > kTileRows)
      groups[group_count++] = {{token, token}, row_count, 0};
    groups[group_count - 1].tokens.end += 1;
    groups[group_count - 1].rows += rows;
    row_count += rows;
  }

  // What is left of a token once its parts along the float directions are noted.
  QCOMPILE_INLINE const float* without_directions(const float* values, const Version& version,
                                                  Index token, float* buffer) const {
    if (version.conditioning.directions() == 0) return values;
    version.conditioning.split(values, buffer, version.along[token]);
    return buffer;
  }

  QCOMPILE_INLINE Rounding rounding_for(Spread spread) const {
    const float step = step_for(spread.peak, Int8::kLargest);
    return {{step, !(spread.peak < step_.wide_peak * std::sqrt(spread.mean_square))}, 1.f / step};
  }

  QCOMPILE_INLINE void round_run(const float* values, Index count, Rounding rounding,
                                 char* to) const {
    if (grouped)
      return round_nested(*grouped, values, rounding.inverse, to,
                          rounding.token.wide ? to + stride : nullptr);
    round_left(values, count, rounding.inverse, to);
    if (rounding.token.wide) round_remainder(values, count, rounding.inverse, to + stride);
  }

  QCOMPILE_FLATTEN __attribute__((noinline)) void round_int8(const float* const* values,
                                                             const Row* ahead, Range tokens) {
    const Index versions = version_count_;
    for (Index t = tokens.begin, i = 0; t < tokens.end; ++t, ++values, ++ahead) {
      for (Index v = 0; v < versions; ++v, ++i) {
        float* const rotated = rotated_ + i * depth;
        const float* const rest = without_directions(*values, versions_[v], t, rotated);
        pending_[i].extent = rotate(rest, rotated, depth, versions_[v].factors, ahead->data);
      }
    }
    for (Pending* row = pending_; row != pending_ + tokens.size() * versions; ++row)
      row->rounding = rounding_for(row->extent.spread(depth));
    for (Index t = tokens.begin, i = 0; t < tokens.end; ++t) {
      bool wide = false;
      for (Index v = 0; v < versions; ++v, ++i) {
        wide |= (versions_[v].tokens[t] = pending_[i].rounding.token).wide;
        round_run(rotated_ + i * depth, depth, pending_[i].rounding,
                  versions_[v].codes + row_count * stride);
      }
      add_token(t, wide);
    }
  }

  QCOMPILE_FLATTEN __attribute__((noinline)) void round_patch(Index token) {
    const Rounding rounding = rounding_for(pixels_->select(wanted[first_token + token]));
    char* const to = shared_->codes + row_count * stride;
    pixels_->for_each_run([&](const float* values, Index first, Index count) {
      round_run(values, count, rounding, to + first);
    });
    add_token(token, (shared_->tokens[token] = rounding.token).wide);
  }

  void round_grouped(const float* values, Index token) {
    const Branch& first = step_.branches.front();
    const char* const order =
        frame_.address(first.product.weight) + panel_count(first) * panel_size;
    bool wide = false;
    for (const Version* version = versions_; version != versions_ + version_count_; ++version) {
      arrange(step_, without_directions(values, *version, token, rotated_), version->factors, order,
              rotated_);
      char* const to = version->codes + row_count * stride;
      wide = round_to_spans(*grouped, step_.wide_peak == 0, rotated_, to, to + stride);
      version->tokens[token] = {1, wide};
    }
    add_token(token, wide);
  }

  const Linear& step_;
  const Frame& frame_;
  const Index batch_;
  const TokenReader reader_;
  Version* const versions_;
  Index version_count_ = 0;
  const Version* shared_ = nullptr;
  float* rotated_;  // Each version of each token of a batch, as is `pending_`.
  Pending* pending_;
  std::optional<RotatedPixels> pixels_;
};

}  // namespace
}  // namespace qcompile
