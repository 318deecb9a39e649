// Linear layers that share an input, and how the threads divide them.
//
// Every token goes through the same arithmetic however many there are and whoever runs it.
#pragma once

#include "linear/columns.h"

namespace qcompile {
namespace {

// Into how many parts to cut the tokens; the threads of a part split the columns. Threads that
// share tokens each round them, and threads that share columns each read them. Threads that
// the parts leave over have no columns of their own, and only help the others.
int token_parts(Index tokens, Index columns, bool is_int8, int threads) {
  // Reading a column takes as long as its product with 28 tokens, and goes on meanwhile. Rounding a
  // token that another core wrote takes as long as 160 columns. Other weights are prepared first.
  const Index per_column = is_int8 ? 2 : 7;
  const auto cost = [&](int parts) {
    const Index own = ceil_div(tokens, parts);
    return (std::max<Index>(own, 28) + per_column) * ceil_div(columns, threads / parts) + 160 * own;
  };
  int best = 1;
  for (int parts = 2; parts <= threads && parts * kTileRows <= tokens; ++parts) {
    if (cost(parts) < cost(best)) best = parts;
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
    const int parts =
        token_parts(all_tokens_, count * kPanelWidth, step.format.codes == Codes::int8, team.size);
    tokens_ = Range{0, all_tokens_}.part(team.index % parts, parts);
    pieces_ = Pieces(step, Range{0, count}.part(team.index / parts, team.size / parts),
                     all_tokens_ <= kMostStreamedTokens);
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
    prefetch_bias(pieces_[0].branch->product, pieces_[0].first, frame_);
    Workspace workspace;
    QuantizedTokens input(step_, frame_, ceil_div(tokens_.size(), passes),
                          step_.format.nested && all_tokens_ > kMostNarrowTokens, workspace);
    for (Index pass = 0; pass < passes; ++pass) {
      // The last pass has the barrier, and offers its work to the others.
      if (pass + 1 < passes && frame_.is_interrupted()) continue;
      input.quantize(tokens_.part(pass, passes), stores_normed_);
      Work work{pieces_, Queue({0, pieces_.size()}, shares_work()), input};
      if (pass + 1 < passes) {
        run_own(work, first_weights());
      } else {
        run_together(work, after);
      }
    }
  }

 private:
  // Even a vocabulary's weights take one pass, which on one slow core can last a second.
  static constexpr Index kPiecesPerPoll = 64;

  struct Work {
    const Pieces& pieces;
    Queue left;
    const QuantizedTokens& input;
  };

  Ahead first_weights() const { return weights_of(pieces_[0]); }

  void run_own(Work& work, Ahead after) const {
    Piece next = pieces_[0];
    for (Range taken; (taken = work.left.take_first()).size() > 0;) {
      if (taken.end % kPiecesPerPoll == 0 && frame_.is_interrupted()) return;
      const Piece piece = std::exchange(next, pieces_[taken.end]);
      multiply(piece, next.count > 0 ? weights_of(next) : after, work.input);
    }
  }

  // Memory is the limit for one tile of tokens, and all threads wait for it alike.
  bool shares_work() const { return frame_.team.size > 1 && all_tokens_ > kTileRows; }

  void run_together(Work& work, Ahead after) const {
    const Team& team = frame_.team;
    if (!shares_work()) return run_own(work, after), team.wait();
    auto& offer = team.shared->members[team.index].offer;
    offer.store(&work, std::memory_order_release);
    run_own(work, after);
    offer.store(nullptr, std::memory_order_relaxed);
    team.for_each_neighbour([&](const Team::Member& member) {
      auto* other = static_cast<Work*>(member.offer.load(std::memory_order_acquire));
      for (Range taken; other && (taken = other->left.take_last()).size() > 0;) {
        const bool same_tokens = other->input.first_token == work.input.first_token;
        multiply(other->pieces[taken.begin], after, same_tokens ? work.input : other->input);
      }
    });
    team.wait();
  }

  Ahead weights_of(const Piece& piece) const {
    const auto start = [&](const Product& product) {
      return frame_.address(product.weight) + piece.first * panel_size_;
    };
    const char* const product = start(piece.branch->product);
    return {{product, piece.step * panel_size_},
            piece.branch->gate ? start(*piece.branch->gate) : product + kTilePanels * panel_size_};
  }

  void multiply(const Piece& piece, Ahead ahead, const QuantizedTokens& input) const {
    const auto run = input.grouped ? run_piece<GroupedBlock> : run_piece<Int8Block>;
    run(piece, pieces_.streamed(), ahead, input, frame_);
  }

  const Linear& step_;
  const Frame& frame_;
  Index all_tokens_;
  Range tokens_;
  Pieces pieces_;
  Index panel_size_;
  bool stores_normed_;
};

}  // namespace
}  // namespace qcompile
