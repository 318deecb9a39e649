// Attention for many queries: pack one head's keys and values, then pass tiles of queries over
// them.
#pragma once

#include "attention/job.h"
#include "linear/int8_panels.h"

namespace qcompile {
namespace {

struct Int8Scores {
  using KeyDot = Int8Dot;
  using ValueDot = HalfDot;
  static constexpr int kElementSize = 1;

  static Index panel_size(Index depth) { return int8_panel_size(depth); }
  static void pack_keys(float* rows, Index depth, char* panel) {
    pack_int8_panel(rows, depth, panel);
  }

  // Returns the factor that the query's scores still need.
  static QCOMPILE_INLINE float pack_query(float* row, Index depth, char* to) {
    const float step = step_for(rotate(row, row, depth).peak, Int8::kLargest);
    round_left(row, depth, step, to);
    return step;
  }

  static QCOMPILE_INLINE Floats read_sums(const float* sums, const char* panels, Index depth,
                                          Index key) {
    return Dequantizer::at(panels, depth, key)(sums);
  }
};

struct FloatScores {
  using KeyDot = Float32Dot;
  using ValueDot = Float32Dot;
  static constexpr int kElementSize = 4;

  static Index panel_size(Index depth) { return (depth + 1) * kLine; }
  static void pack_keys(float* rows, Index depth, char* panel) {
    for (Index column = 0; column < kPanelWidth; ++column)
      set_column(panel, column, rows + column * depth, depth);
  }
  static float pack_query(float* row, Index depth, char* to) {
    std::memcpy(to, row, 4 * depth);
    return 1;
  }
  static QCOMPILE_INLINE Floats read_sums(const float* sums, const char*, Index, Index) {
    return read<Floats>(sums);
  }
};

template <class Scores, class Source>
class PrefillAttention {
 public:
  using Job = AttentionJob<Source>;

  PrefillAttention(const Job& job, Workspace& workspace)
      : job_(job),
        padded_keys_(round_up(job.key_length, kPanelWidth)),
        panel_size_(Scores::panel_size(job.depth)),
        query_size_(job.depth * Scores::kElementSize),
        key_rows_(workspace.take<float>(padded_keys_ * job.depth)),
        keys_(workspace.take<char>(padded_keys_ / kPanelWidth * panel_size_)),
        values_(job.key_length, job.width, workspace),
        shared_(workspace.take<std::int32_t>(padded_keys_)),
        staged_(workspace.take<float>(kBlock * std::max(job.depth, job.width))),
        queries_(workspace.take<char>(kBlock * query_size_)),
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
      if (std::exchange(packed, unit) != unit)
        pack_head(job_.sequence_of(unit), job_.head_of(unit));
      for (Index block = task % parts; block < blocks; block += parts) {
        attend(unit, {block * kBlock, std::min((block + 1) * kBlock, job_.rows)});
      }
    });
  }

 private:
  // Queries that go over a chunk of keys while it is in the cache.
  static constexpr Index kBlock = 48;

  void pack_head(Index sequence, Index head) {
    const Index depth = job_.depth, end = job_.mask.length(sequence);
    for (Index key = 0; key < end; key += kPanelWidth) {
      float* rows = key_rows_ + key * depth;
      job_.source.read_run(kKey, sequence, head, job_.run_at(sequence, key), rows);
      if (job_.source.rotated()) rotate_rows(rows);
      job_.source.read_run(kValue, sequence, head, job_.run_at(sequence, key), staged_);
      values_.set_run(key, staged_);
    }
    if (job_.step.quantized && job_.step.soft_cap == 0) center_keys(sequence, head);
    for (Index key = 0; key < end; key += kPanelWidth) {
      Scores::pack_keys(key_rows_ + key * depth, depth, keys_ + key / kPanelWidth * panel_size_);
    }
  }

  void rotate_rows(float* rows) const {
    for (Index row = 0; row < kPanelWidth; ++row)
      hadamard(rows + row * job_.depth, rows + row * job_.depth, job_.depth);
  }

  // Softmax ignores what all keys have in common, and rounding is finer without it. The mean is
  // over the keys that every query sees, so neither padding nor the future reaches a result.
  void center_keys(Index sequence, Index head) {
    if (job_.step.masking.keep && job_.step.masking.fill > kMasked) return;
    if (sequence != shared_sequence_ || !job_.mask.same_for_all_heads()) {
      shared_count_ = job_.mask.find_shared_keys(
          sequence, {head * job_.group, (head + 1) * job_.group}, shared_);
      shared_sequence_ = sequence;
    }
    if (shared_count_ == 0) return;
    const Index depth = job_.depth, keys = job_.mask.length(sequence);
    const std::int32_t* const shared = shared_;
    for (float* column = key_rows_; column < key_rows_ + depth; column += kLanes) {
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
    job_.list_queries(unit, rows, queries);
    for (Index r = 0; r < count; ++r)
      job_.queries(queries[r].sequence, queries[r].head, queries[r].token, staged_ + r * depth);
    for (Index r = 0; r < count; ++r) job_.output_of(queries[r]).prefetch();
    Range span = {};
    for (Index r = 0; r < count; ++r) {
      factors_[r] = Scores::pack_query(staged_ + r * depth, depth, queries_ + r * query_size_) *
                    job_.step.scale;
      masks_[r] = job_.mask_of(queries[r]);
      if (r == 0 || !heads_share_mask || queries[r].token != queries[r - 1].token)
        span = masks_[r].span();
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

  void attend_tile(Range rows, Range keys) {
    multiply_across<typename Scores::KeyDot, Mode::plain>(
        rows.size(), keys.size() / kPanelWidth,
        {queries_ + rows.begin * query_size_, query_size_,
         keys_ + keys.begin / kPanelWidth * panel_size_, panel_size_, query_size_ / 4,
         softmax_.scores, sizeof softmax_.scores[0]});
    for (Index r = rows.begin; r < rows.end; ++r) {
      softmax_.weigh(
          r - rows.begin, keys, masks_[r], gathered_[r], job_.width,
          [factor = factors_[r], panels = keys_, depth = job_.depth](const float* sums, Index key) {
            return Scores::read_sums(sums, panels, depth, key) * factor;
          });
    }
    softmax_.gather(rows.size(), keys, values_, sums_ + rows.begin * job_.width);
  }

  const Job& job_;
  const Index padded_keys_;
  const Index panel_size_;
  const Index query_size_;
  float* const key_rows_;
  char* const keys_;
  const ValuePanels<typename Scores::ValueDot> values_;
  std::int32_t* const shared_;
  float* const staged_;
  char* const queries_;
  float* const sums_;
  Index shared_sequence_ = -1;
  Index shared_count_ = 0;
  float factors_[kBlock];
  MaskRow masks_[kBlock];
  Gathered gathered_[kBlock];
  SoftmaxTile<typename Scores::ValueDot> softmax_;
};

}  // namespace
}  // namespace qcompile
