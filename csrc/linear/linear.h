// Linear layers that share an input: the products, then activation, gate and residual on the tile.
//
// Every token goes through the same arithmetic however many there are and whoever runs it.
#pragma once

#include "convolution/batch_norm.h"
#include "linear/column_blocks.h"

namespace qcompile {
namespace {

// The same columns of consecutive tokens. If `kPlain`, they are a whole tile's width of floats.
template <bool kPlain>
class TileColumns {
 public:
  TileColumns(const Frame& frame, View matrix, const QuantizedTokens& input, Range columns)
      : first_(frame.row(matrix, 0).slice(
            columns.begin, std::min(columns.end, frame[matrix].shape[1]) - columns.begin)),
        stride_(frame[matrix].strides[0]),
        wanted_(input.wanted),
        first_token_(input.first_token) {}

  QCOMPILE_INLINE Row operator[](Index token) const {
    return {first_.data + wanted_[first_token_ + token] * stride_,
            kPlain ? Type::float32 : first_.type, kPlain ? kTileWidth : first_.size};
  }

 private:
  Row first_;
  Index stride_;
  WantedRows wanted_;
  Index first_token_;
};

// The weights that a thread reads next, and so fetches while it multiplies the present ones.
struct Ahead {
  const char* product;
  const char* gate;
};

// Few weights have float directions, and the others should not pay for a check in the inner loop.
template <class Block, bool kPlain, bool kDirections>
void run_columns(const Branch& branch, Range panels, Ahead ahead, const QuantizedTokens& input,
                 const Frame& frame) {
  const auto &product_input = input.version_for(branch.product),
             &gate_input = branch.gate ? input.version_for(*branch.gate) : product_input;
  Block product(branch.product, panels, ahead.product, input, product_input.codes, frame);
  // GCC would fill an optional that starts out empty with zeros.
  auto gate = branch.gate ? std::make_optional<Block>(*branch.gate, panels, ahead.gate, input,
                                                      gate_input.codes, frame)
                          : std::nullopt;
  const Range columns{panels.begin * kPanelWidth, panels.end * kPanelWidth};
  const TileColumns<kPlain> output(frame, branch.output, input, columns);
  const TileColumns<kPlain> residual(frame, branch.residual.value_or(branch.output), input,
                                     columns);
  const bool gated = gate.has_value(), has_residual = branch.residual.has_value();
  const Activation activation = branch.activation;
  const TileNorm<kTileVectors> normalize(branch, columns.begin, frame);
  const bool rectified = branch.rectified;

  for (Index g = 0; g < input.group_count; ++g) {
    const Range tokens = input.groups[g].tokens;
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      output[t].prefetch();
      if (has_residual) residual[t].prefetch();
    }
    product.multiply_group(g);
    if (gated) gate->multiply_group(g);
    for (Index t = tokens.begin, row = 0; t < tokens.end; ++t) {
      const auto result = [&](const Block& block, const QuantizedTokens::Version& version) {
        const TileRow rounded = block.result(row, version.tokens[t]);
        if constexpr (kDirections) return add_directions(rounded, version, t, panels);
        return rounded;
      };
      TileRow y = activate(activation, normalize(result(product, product_input)));
      if (gated)
        y = TileRow::of(
            [&, factor = result(*gate, gate_input)](int v) { return y[v] * factor[v]; });
      if (has_residual) y = TileRow::of([&](int v) { return y[v] + residual[t].at(v * kLanes); });
      if (rectified) y = activate(Activation::relu, y);
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) output[t].set(v * kLanes, y[v]);
      row += input.row_counts[t];
    }
  }
}

template <class Block>
auto columns_kernel(bool plain, bool directions) {
  if (directions) return plain ? run_columns<Block, true, true> : run_columns<Block, false, true>;
  return plain ? run_columns<Block, true, false> : run_columns<Block, false, false>;
}

// Into how many parts to cut the tokens; the threads of a part split the columns. Threads that
// share tokens each round them, and threads that share columns each read them.
int token_parts(Index tokens, Index columns, int threads) {
  // Rounding a token takes as long as 96 columns, and reading a column as long as 12 tokens.
  const auto cost = [&](int parts) {
    return (ceil_div(tokens, parts) + 12) * (ceil_div(columns, threads / parts) + 96);
  };
  int best = 1;
  for (int parts = 2; parts <= threads && parts * kTileRows <= tokens; ++parts) {
    if (threads % parts == 0 && cost(parts) < cost(best)) best = parts;
  }
  return best;
}

// One thread's part of a step: some tokens, and a run of the panels of all branches end to end.
class LinearShare {
 public:
  LinearShare(const Linear& step, const Frame& frame) : step_(step), frame_(frame) {
    Index count = 0;
    for (const Branch& branch : step.branches) count += panel_count(branch);
    const Team& team = frame.team;
    all_tokens_ = WantedRows::count(step.wanted, step.branches.front().output, frame);
    const int parts = token_parts(all_tokens_, count * kPanelWidth, team.size);
    tokens_ = Range{0, all_tokens_}.part(team.index % parts, parts);
    panels_ = Range{0, count}.part(team.index / parts, team.size / parts);
    stores_normed_ = step.normed && team.index < parts;
    panel_size_ = panel_size_of(step);
  }

  // For the step before this one. This step starts by reading its weights' headers, and would wait
  // for memory once for each.
  Ahead prepare() const {
    if (step_.format.conditioned) {
      for_each_product(step_, [&](const Product& product, Index panels) {
        __builtin_prefetch(frame_.address(product.weight) + panels * panel_size_, 0, 2);
      });
    }
    return first_weights();
  }

  // `after` is what this thread reads in the next linear step. Ends with a barrier.
  void run(Ahead after) const {
    if (all_tokens_ == 0) return frame_.team.wait();
    // A block's codes share the L2 cache with two blocks of columns.
    const Index capacity = std::clamp<Index>((384 << 10) / step_.inputs, 48, 192);
    const Index passes = ceil_div(tokens_.size(), capacity);
    Workspace workspace;
    QuantizedTokens input(step_, frame_, ceil_div(tokens_.size(), passes), workspace);
    for (Index pass = 0; pass < passes; ++pass) {
      // The last pass has the barrier, and offers its work to the others.
      if (pass + 1 < passes && frame_.is_interrupted()) continue;
      input.quantize(tokens_.part(pass, passes), stores_normed_);
      Work work{Queue(panels_, shares_work()), input};
      if (pass + 1 < passes) {
        run_own(work, first_weights());
      } else {
        run_together(work, after);
      }
    }
  }

 private:
  // Even a vocabulary's weights take one pass, which on one slow core can last a second.
  static constexpr Index kPanelsPerPoll = 256;

  struct Work {
    Queue panels;
    const QuantizedTokens& input;
  };

  struct ColumnBlock {
    const Branch& branch;
    Range panels;
  };

  Ahead first_weights() const { return weights_of(first_block(panels_)); }

  void run_own(Work& work, Ahead after) const {
    const auto front = [&](Range left) {
      return Range{left.begin, left.begin + first_block(left).panels.size()};
    };
    for (Range piece; (piece = work.panels.take(front)).size() > 0;) {
      if (piece.end % kPanelsPerPoll < piece.size() && frame_.is_interrupted()) return;
      const Range rest{piece.end, panels_.end};
      multiply(piece, rest.size() > 0 ? weights_of(first_block(rest)) : after, work.input);
    }
  }

  // Memory is the limit for one tile of tokens, and all threads wait for it alike.
  bool shares_work() const { return frame_.team.size > 1 && all_tokens_ > kTileRows; }

  void run_together(Work& work, Ahead after) const {
    const Team& team = frame_.team;
    const bool helps = shares_work();
    if (helps) team.shared->members[team.index].offer.store(&work, std::memory_order_release);
    run_own(work, after);
    if (helps) team.shared->members[team.index].offer.store(nullptr, std::memory_order_relaxed);
    const auto back = [&](Range left) {
      const Index within = first_block({left.end - 1, left.end}).panels.end;
      return Range{left.end - std::min({Index{kTilePanels}, within, left.size()}), left.end};
    };
    for (int step = 1; helps && step < std::min(team.size, 4); ++step) {
      const auto& member = team.shared->members[(team.index + step) % team.size];
      auto* other = static_cast<Work*>(member.offer.load(std::memory_order_acquire));
      for (Range piece; other && (piece = other->panels.take(back)).size() > 0;) {
        const bool same_tokens = other->input.first_token == work.input.first_token;
        multiply(piece, after, same_tokens ? work.input : other->input);
      }
    }
    team.wait();
  }

  // Up to a tile's width from the start of these panels, within one branch.
  ColumnBlock first_block(Range panels) const {
    const Branch* branch = step_.branches.data();
    for (; branch != &step_.branches.back() && panels.begin >= panel_count(*branch); ++branch)
      panels = {panels.begin - panel_count(*branch), panels.end - panel_count(*branch)};
    panels.end = std::min({panels.begin + kTilePanels, panel_count(*branch), panels.end});
    return {*branch, panels};
  }

  Ahead weights_of(const ColumnBlock& block) const {
    const auto start = [&](const Product& product) {
      return frame_.address(product.weight) + block.panels.begin * panel_size_;
    };
    const char* const product = start(block.branch.product);
    return {product,
            block.branch.gate ? start(*block.branch.gate) : product + kTilePanels * panel_size_};
  }

  void multiply(Range piece, Ahead ahead, const QuantizedTokens& input) const {
    const auto [branch, panels] = first_block(piece);
    const bool plain = frame_[branch.output].type == Type::float32 &&
                       frame_[branch.residual.value_or(branch.output)].type == Type::float32 &&
                       panels.size() == kTilePanels && panels.end * kPanelWidth <= branch.outputs;
    const auto run = input.grouped ? columns_kernel<GroupedBlock>(plain, input.has_directions)
                                   : columns_kernel<Int8Block>(plain, input.has_directions);
    run(branch, panels, ahead, input, frame_);
  }

  const Linear& step_;
  const Frame& frame_;
  Index all_tokens_;
  Range tokens_;
  Range panels_;
  Index panel_size_;
  bool stores_normed_;
};

}  // namespace
}  // namespace qcompile
