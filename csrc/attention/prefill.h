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
        staged_(workspace.take<float>(kBlock * job.depth)),
        needs_(workspace.take<Tiles>(padded_keys_ / kPanelWidth)),
        codes_(workspace.take<char>(kBlock * job.depth)),
        sums_(workspace.take<float>(kBlock * job.width)),
        softmax_(job.step.soft_cap) {}

  void run() {
    const Team& team = job_.frame.team;
    const Index units = job_.units(), parts = parts_of_a_head();
    // With few heads, tasks take turns at one head's blocks, which also evens out a causal mask.
    const Index size = std::min(round_up(ceil_div(job_.rows, parts), kTileRows), kBlock),
                blocks = ceil_div(job_.rows, size);
    team.deal(units * parts, [&](Index task) {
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
  // Queries that go over a chunk of keys while it is in the cache.
  static constexpr Index kBlock = 48;

  // A bit for each tile of a block.
  using Tiles = std::uint32_t;
  static_assert(kBlock / kTileRows <= 32);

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
    typename Job::Query queries[kBlock];
    const Index count = rows.size(), depth = job_.depth;
    queries[0] = job_.query_at(unit, rows.begin);
    for (Index r = 1; r < count; ++r) queries[r] = job_.after(queries[r - 1], job_.head_of(unit));
    for (Index r = 0; r < count; ++r)
      job_.queries(queries[r].sequence, queries[r].head, queries[r].token, staged_ + r * depth);
    for (Index r = 0; r < count; ++r) job_.output_of(queries[r]).prefetch();

    const Range span = find_needs(queries, count);
    head_.select(unit);
    for (Index key = span.begin; key < span.end; key += kPanelWidth) {
      if (needs_[key / kPanelWidth]) head_.pack(key);
    }
    for (Index r = 0; r < count; ++r) {
      prepared_[r] = head_.keys.prepare(staged_ + r * depth, masks_[r], codes_ + r * depth);
      gathered_[r].values = sums_ + r * job_.width;
      gathered_[r].reset(job_.width);
    }
    for (Index chunk = span.begin / kKeyChunk * kKeyChunk; chunk < span.end; chunk += kKeyChunk) {
      for (Index r = 0; r < count; r += kTileRows) {
        for_each_needed(r / kTileRows, span.within({chunk, chunk + kKeyChunk}), [&](Range keys) {
          attend_tile({r, std::min(r + kTileRows, count)}, keys);
        });
      }
    }
    for (Index r = 0; r < count; ++r) job_.finish(queries[r], gathered_[r]);
  }

  // Fills `masks_` and `needs_`, and returns the keys from the first needed panel to the last.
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
        masks_[end] = row;
      }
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

  // Neighbours of one precision share a product.
  void multiply_tile(Range rows, Range keys) {
    constexpr Index kStride = sizeof softmax_.scores[0];
    for (Index first = rows.begin, end = first; first < rows.end; first = end) {
      const bool rounded = prepared_[first].rounded;
      while (end < rows.end && prepared_[end].rounded == rounded) ++end;
      float* const sums = softmax_.scores[first - rows.begin];
      if (rounded) {
        head_.keys.multiply_codes(codes_ + first * job_.depth, end - first, keys, sums, kStride);
      } else {
        head_.keys.multiply_floats(staged_ + first * job_.depth, end - first, keys, sums, kStride);
      }
    }
  }

  QCOMPILE_FLATTEN __attribute__((noinline)) void attend_tile(Range rows, Range keys) {
    multiply_tile(rows, keys);
    // Each pass over a row ends in a slow sum across lanes, which the next row's pass hides.
    float peaks[kTileRows];
    for (Index r = 0; r < rows.size(); ++r) {
      peaks[r] = head_.keys.with_scores(prepared_[rows.begin + r], [&](auto score) {
        return softmax_.finish(r, keys, masks_[rows.begin + r], score);
      });
    }
    for (Index r = 0; r < rows.size(); ++r)
      softmax_.weigh(r, keys, peaks[r], gathered_[rows.begin + r], job_.width);
    softmax_.gather(rows.size(), keys, head_.values, sums_ + rows.begin * job_.width);
  }

  const Job& job_;
  const Index padded_keys_;
  PackedHead<ValueDot, Source> head_;
  float* const staged_;
  Tiles* const needs_;  // Which tiles see each panel of keys.
  char* const codes_;
  float* const sums_;
  KeyPanels::Query prepared_[kBlock];
  MaskRow masks_[kBlock];
  Gathered gathered_[kBlock];
  SoftmaxTile<ValueDot, kPrecise> softmax_;
};

}  // namespace
}  // namespace qcompile
