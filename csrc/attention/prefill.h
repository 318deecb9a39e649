// Attention for many queries: pack one head's keys and values, then pass tiles of queries over
// them.
#pragma once

#include "attention/packed_head.h"

namespace qcompile {
namespace {

template <bool kPrecise, class Source>
class PrefillAttention {
 public:
  using Job = AttentionJob<Source>;
  using ValueDot = std::conditional_t<kPrecise, Float32Dot, HalfDot>;

  PrefillAttention(const Job& job, Workspace& workspace)
      : job_(job),
        padded_keys_(round_up(job.key_length, kPanelWidth)),
        head_(job, workspace),
        queries_(job.depth, workspace),
        needs_(workspace.take<Tiles>(padded_keys_ / kPanelWidth)),
        softmax_(job.step.soft_cap, job.width, workspace) {}

  void run() {
    const Team& team = job_.frame.team;
    const Index units = job_.units(), parts = parts_of_a_head();
    // With few heads, tasks take turns at one head's blocks, which also evens out a causal mask.
    const Index size = std::min(round_up(ceil_div(job_.rows, parts), kTileRows), kQueryBlock),
                blocks = ceil_div(job_.rows, size);
    team.divide(units * parts, [&](Index task) {
      const Index unit = task / parts;
      if (job_.frame.watchdog.is_set()) return;
      for (Index block = task % parts; block < blocks && !job_.frame.is_interrupted();
           block += parts) {
        const Range rows =
            job_.wanted_part(unit, {block * size, std::min((block + 1) * size, job_.rows)});
        if (rows.size() == 0) continue;
        attend(unit, rows);
      }
    });
  }

 private:
  // A bit for each tile of a block.
  using Tiles = std::uint32_t;
  static_assert(kQueryBlock / kTileRows <= 32);

  // Among how many tasks to divide a head's rows. Each of them packs the head.
  Index parts_of_a_head() const {
    const Index threads = job_.frame.team.size;
    const auto cost = [&](Index parts) {
      // Packing takes as long as this many rows. Threads differ in speed, so count half a task
      // more.
      constexpr Index kPacking = 12;
      return (2 * ceil_div(job_.units() * parts, threads) + 1) *
             (round_up(ceil_div(job_.rows, parts), kTileRows) + kPacking);
    };
    Index best = 1;
    for (Index parts = 2; parts <= threads; ++parts) best = cost(parts) < cost(best) ? parts : best;
    return best;
  }

  void attend(Index unit, Range rows) {
    typename Job::Query queries[kQueryBlock];
    const Index count = rows.size(), group = job_.group, key_head = job_.head_of(unit);
    queries[0] = job_.query_at(unit, rows.begin);
    for (Index r = 1; r < count; ++r) queries[r] = job_.after(queries[r - 1], key_head);
    for (Index r = 0; r < std::min(count, group); ++r) {
      const auto [sequence, head, token] = queries[r];
      job_.queries.read_tokens(sequence, head, {token, token + ceil_div(count - r, group)},
                               queries_.values + r * job_.depth, group * job_.depth);
    }

    const Range span = needs_of(queries, count);
    head_.select(unit);
    for (Index key = span.begin; key < span.end; key += kPanelWidth) {
      if (needs_[key / kPanelWidth]) head_.pack(key);
    }
    head_.keys.prepare(queries_, count);
    softmax_.reset();
    for (Index chunk = span.begin / kKeyChunk * kKeyChunk; chunk < span.end; chunk += kKeyChunk) {
      for (Index r = 0; r < count; r += kTileRows) {
        const Range tile{r, std::min(r + kTileRows, count)};
        if (chunk <= span.begin) prefetch(queries[r], queries[tile.end - 1], key_head);
        for_each_needed(r / kTileRows, span.within({chunk, chunk + kKeyChunk}), [&](Range keys) {
          softmax_.attend(queries_, tile, keys, open_[r / kTileRows], head_.keys, head_.values);
        });
      }
    }
    softmax_.finish(count, [&](Index r, Gathered gathered) { job_.finish(queries[r], gathered); });
  }

  // While a tile is multiplied, its tokens of the next head are fetched.
  QCOMPILE_INLINE void prefetch(const typename Job::Query& first, const typename Job::Query& last,
                                Index key_head) const {
    const Range tokens{first.token, last.token + 1};
    for (Index head = (key_head + 1) * job_.group; head < (key_head + 2) * job_.group; ++head)
      job_.queries.prefetch(first.sequence, head, tokens);
    job_.source.prefetch(first.sequence, key_head + 1, tokens);
  }

  // A mask that is one row for each sequence leaves the last block's answer standing.
  Range needs_of(const typename Job::Query* queries, Index count) {
    const bool is_one_row = job_.mask.same_for_all_heads() && job_.mask.same_for_all_queries();
    const std::pair block{queries->sequence, count};
    if (std::exchange(last_block_, block) != block || !is_one_row)
      span_ = find_needs(queries, count);
    return span_;
  }

  // Fills the masks, `open_` and `needs_`. Returns the keys from the first needed panel to the
  // last.
  Range find_needs(const typename Job::Query* queries, Index count) {
    const Mask& mask = job_.mask;
    const auto shares_mask = [&](Index r) {
      return r > 0 && (mask.same_for_all_heads() || queries[r].head == queries[r - 1].head) &&
             (mask.same_for_all_queries() || queries[r].token == queries[r - 1].token);
    };
    std::fill_n(needs_, padded_keys_ / kPanelWidth, 0);
    Range all = kNoKeys;
    for (Index first = 0, end; first < count; first = end) {
      MaskRow row = job_.mask_of(queries[first]);
      const Range span = row.span();
      Tiles tiles = 0;
      for (end = first; end == first || (end < count && shares_mask(end)); ++end) {
        tiles |= Tiles{1} << end / kTileRows;
        queries_.masks[end] = row;
      }
      const Range open = row.open_part(span);
      for (Index tile = first / kTileRows; tile * kTileRows < end; ++tile)
        open_[tile] = tile * kTileRows < first ? open_[tile].within(open) : open;
      if (span.size() == 0) continue;
      // If even its first key is hidden, then all are, and the query weighs them all.
      const Range panels = span.aligned(kPanelWidth);
      const bool has_gaps =
          mask.can_have_gaps() && !row.hides({panels.begin, panels.begin + kPanelWidth});
      for (Index key = panels.begin; key < panels.end; key += kPanelWidth) {
        Tiles& need = needs_[key / kPanelWidth];
        if (!has_gaps || (~need & tiles && !row.hides({key, key + kPanelWidth}))) need |= tiles;
      }
      all = cover(all, panels);
    }
    return all.size() > 0 ? all : Range{0, 0};
  }

  // Gives `body` each longest run of panels among these keys that a tile needs.
  template <class Body>
  QCOMPILE_INLINE void for_each_needed(Index tile, Range keys, Body body) const {
    const auto is_needed = [&](std::size_t key) { return needs_[key / kPanelWidth] >> tile & 1; };
    for (Index first = keys.begin, end; first < keys.end; first = end + kPanelWidth) {
      for (end = first; end < keys.end && is_needed(end);) end += kPanelWidth;
      if (end > first) body(Range{first, end});
    }
  }

  const Job& job_;
  const Index padded_keys_;
  PackedHead<ValueDot, Source> head_;
  QueryBlock queries_;
  Tiles* const needs_;                   // Which tiles see each panel of keys.
  Range open_[kQueryBlock / kTileRows];  // Keys that no mask of a tile touches.
  Range span_;
  std::pair<Index, Index> last_block_{-1, 0};  // Its sequence, and its count of queries.
  TileSoftmax<ValueDot, kPrecise> softmax_;
};

}  // namespace
}  // namespace qcompile
