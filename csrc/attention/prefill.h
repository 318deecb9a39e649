// Attention for many queries: pack one head's keys and values, then pass tiles of queries over
// them.
#pragma once

#include "attention/job.h"
#include "attention/scores.h"

namespace qcompile {
namespace {

template <class ValueDot, class Source>
class PrefillAttention {
 public:
  using Job = AttentionJob<Source>;

  PrefillAttention(const Job& job, Workspace& workspace)
      : job_(job),
        padded_keys_(round_up(job.key_length, kPanelWidth)),
        keys_(job.step, padded_keys_, job.depth, workspace),
        values_(job.key_length, job.width, workspace),
        shared_(workspace.take<std::int32_t>(padded_keys_)),
        staged_(workspace.take<float>(kBlock * std::max(job.depth, job.width))),
        codes_(workspace.take<char>(kBlock * job.depth)),
        sums_(workspace.take<float>(kBlock * job.width)),
        softmax_(job.step.soft_cap) {}

  void run() {
    // With few heads, tasks take turns at one head's blocks, which also evens out a causal mask.
    const Team& team = job_.frame.team;
    const Index units = job_.units(), blocks = ceil_div(job_.rows, kBlock);
    const Index parts = team.size == 1 ? 1 : std::min(ceil_div(4 * team.size, units), blocks);
    Index packed = -1;
    team.deal(units * parts, [&](Index task) {
      const Index unit = task / parts;
      if (job_.frame.watchdog.is_set()) return;
      for (Index block = task % parts; block < blocks && !job_.frame.is_interrupted();
           block += parts) {
        const Range rows =
            job_.wanted_part(unit, {block * kBlock, std::min((block + 1) * kBlock, job_.rows)});
        if (rows.size() == 0) continue;
        if (std::exchange(packed, unit) != unit)
          pack_head(job_.sequence_of(unit), job_.head_of(unit));
        attend(unit, rows);
      }
    });
  }

 private:
  // Queries that go over a chunk of keys while it is in the cache.
  static constexpr Index kBlock = 48;

  void pack_head(Index sequence, Index head) {
    const Index end = job_.mask.length(sequence);
    for (Index key = 0; key < end; key += kPanelWidth) {
      float* rows = keys_.row(key);
      job_.source.read_run(kKey, sequence, head, job_.run_at(sequence, key), rows);
      if (job_.source.rotated(sequence, head)) rotate_rows(rows);
      job_.source.read_run(kValue, sequence, head, job_.run_at(sequence, key), staged_);
      values_.set_run(key, staged_);
    }
    if (job_.step.quantized && job_.step.soft_cap == 0 && !job_.step.sinks)
      center_keys(sequence, head);
    keys_.pack(end);
  }

  void rotate_rows(float* rows) const {
    for (Index row = 0; row < kPanelWidth; ++row)
      hadamard(rows + row * job_.depth, rows + row * job_.depth, job_.depth);
  }

  // Softmax ignores what all keys have in common, and rounding is finer without it. The mean is
  // over the keys that every query sees, so neither padding nor the future reaches a result.
  void center_keys(Index sequence, Index head) {
    const Masking& masking = job_.step.masking;
    if ((masking.keep || masking.window) && masking.fill > kMasked) return;
    if (sequence != shared_sequence_ || !job_.mask.same_for_all_heads()) {
      shared_count_ = job_.mask.find_shared_keys(
          sequence, {head * job_.group, (head + 1) * job_.group}, shared_);
      shared_sequence_ = sequence;
    }
    if (shared_count_ == 0) return;
    const Index depth = job_.depth, keys = job_.mask.length(sequence);
    const std::int32_t* const shared = shared_;
    for (float* column = keys_.row(0); column < keys_.row(1); column += kLanes) {
      Floats sum = {};
      for (Index key = 0; key < keys; ++key)
        sum += Floats(read<Ints>(column + key * depth) & shared[key]);
      const Floats mean = sum / float(shared_count_);
      for (Index key = 0; key < keys; ++key)
        write(column + key * depth, read<Floats>(column + key * depth) - mean);
    }
  }

  void attend(Index unit, Range rows) {
    typename Job::Query queries[kBlock];
    Range spans[kBlock / kTileRows];
    const Index count = rows.size(), depth = job_.depth;
    const bool heads_share_mask = job_.mask.same_for_all_heads();
    queries[0] = job_.query_at(unit, rows.begin);
    for (Index r = 1; r < count; ++r) queries[r] = job_.after(queries[r - 1], job_.head_of(unit));
    for (Index r = 0; r < count; ++r)
      job_.queries(queries[r].sequence, queries[r].head, queries[r].token, staged_ + r * depth);
    for (Index r = 0; r < count; ++r) job_.output_of(queries[r]).prefetch();
    Range span = {};
    for (Index r = 0; r < count; ++r) {
      masks_[r] = job_.mask_of(queries[r]);
      prepared_[r] = keys_.prepare(staged_ + r * depth, masks_[r], codes_ + r * depth);
      if (r == 0 || !heads_share_mask || queries[r].token != queries[r - 1].token)
        span = masks_[r].span().aligned(kPanelWidth);
      spans[r / kTileRows] = cover(r % kTileRows == 0 ? kNoKeys : spans[r / kTileRows], span);
    }
    for (Index r = 0; r < count; ++r) {
      gathered_[r].values = sums_ + r * job_.width;
      gathered_[r].reset(job_.width);
    }
    for (Index chunk = 0; chunk < padded_keys_; chunk += kKeyChunk) {
      for (Index r = 0; r < count; r += kTileRows) {
        const Range all = spans[r / kTileRows];
        const Range keys{std::max(all.begin, chunk), std::min(all.end, chunk + kKeyChunk)};
        if (keys.size() > 0) attend_tile({r, std::min(r + kTileRows, count)}, keys);
      }
    }
    for (Index r = 0; r < count; ++r) job_.finish(queries[r], gathered_[r]);
  }

  // Neighbours of one precision share a product.
  void multiply_tile(Range rows, Range keys) {
    constexpr Index kStride = sizeof softmax_.scores[0];
    for (Index first = rows.begin, end = first; first < rows.end; first = end) {
      const bool rounded = prepared_[first].rounded;
      while (end < rows.end && prepared_[end].rounded == rounded) ++end;
      float* const sums = softmax_.scores[first - rows.begin];
      if (rounded) {
        keys_.multiply_codes(codes_ + first * job_.depth, end - first, keys, sums, kStride);
      } else {
        keys_.multiply_floats(staged_ + first * job_.depth, end - first, keys, sums, kStride);
      }
    }
  }

  void attend_tile(Range rows, Range keys) {
    multiply_tile(rows, keys);
    for (Index r = rows.begin; r < rows.end; ++r) {
      keys_.with_scores(prepared_[r], [&](auto score) {
        softmax_.weigh(r - rows.begin, keys, masks_[r], gathered_[r], job_.width, score);
      });
    }
    softmax_.gather(rows.size(), keys, values_, sums_ + rows.begin * job_.width);
  }

  const Job& job_;
  const Index padded_keys_;
  KeyPanels keys_;
  const ValuePanels<ValueDot> values_;
  std::int32_t* const shared_;
  float* const staged_;
  char* const codes_;
  float* const sums_;
  Index shared_sequence_ = -1;
  Index shared_count_ = 0;
  KeyPanels::Query prepared_[kBlock];
  MaskRow masks_[kBlock];
  Gathered gathered_[kBlock];
  SoftmaxTile<ValueDot> softmax_;
};

}  // namespace
}  // namespace qcompile
