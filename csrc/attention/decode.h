// Attention for a few queries, where reading the keys and values once is all the work.
//
// Long contexts are cut into chunks for the threads. The cuts do not depend on the thread count,
// so neither does the result.
#pragma once

#include "attention/job.h"

namespace qcompile {
namespace {

template <class Source>
class DecodeAttention {
 public:
  using Job = AttentionJob<Source>;

  DecodeAttention(const Job& job, Workspace& workspace)
      : job_(job),
        workspace_(workspace),
        depth_(round_up(job.depth, kSlab)),
        width_(round_up(job.width, kSlab)),
        staged_(workspace.take<float>(kPanelWidth * std::max(depth_, width_))),
        queries_(workspace.take<float>(kRunRows * depth_)),
        softmax_(job.step.soft_cap) {}

  void run() {
    const Team& team = job_.frame.team;
    const Index chunks = std::max<Index>(ceil_div(job_.key_length, kChunk), 1), rows = job_.rows;
    const Index count = job_.units() * chunks * rows;
    const Index size = count * (sizeof(Gathered) + 4 * width_);
    char* memory = workspace_.take<char>(chunks == 1 || team.index == 0 ? size : 0);
    if (chunks > 1) memory = team.broadcast(memory);
    float* const sums = reinterpret_cast<float*>(memory);
    Gathered* const gathered = reinterpret_cast<Gathered*>(sums + count * width_);

    const Range tasks = team.share(job_.units() * chunks);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      for (Index r = task * rows; r < (task + 1) * rows; ++r) {
        gathered[r].values = sums + r * width_;
        gathered[r].reset(width_);
      }
      for (Index r = 0; r < rows; r += kRunRows) {
        attend(task / chunks, {r, std::min(r + kRunRows, rows)}, task % chunks * kChunk,
               gathered + task * rows + r);
      }
    }

    if (chunks > 1) team.wait();
    const Range units = team.share(job_.units());
    for (Index unit = units.begin; unit < units.end; ++unit) {
      for (Index r = 0; r < rows; ++r) {
        Gathered* const first = gathered + unit * chunks * rows + r;
        for (Index chunk = 1; chunk < chunks; ++chunk) first->merge(first[chunk * rows], width_);
        typename Job::Query query;
        job_.list_queries(unit, {r, r + 1}, &query);
        job_.finish(query, *first);
      }
    }
    // The first thread's memory must outlive the others' reads.
    if (chunks > 1) team.wait();
  }

 private:
  // One chunk's keys and values stay in the L2 cache, from their fetch to the last row's use.
  static constexpr Index kChunk = 256;

  void attend(Index unit, Range rows, Index first_key, Gathered* gathered) {
    const Index sequence = job_.sequence_of(unit), head = job_.head_of(unit), count = rows.size();
    if (unit != unit_ || rows.begin != first_row_) take_queries(unit, rows);
    const Range keys{std::max(first_key, span_.begin), std::min(first_key + kChunk, span_.end)};
    if (keys.size() <= 0) return;

    // While the keys are multiplied their values are fetched, and then the next chunk's keys.
    const auto ahead = [&](Side side, Index key) -> const char* {
      if (!direct_ || key >= span_.end) return reinterpret_cast<const char*>(staged_);
      const Run run = job_.source.run(side, sequence, head, job_.run_at(sequence, key));
      if (run.scales) __builtin_prefetch(run.scales, 0, 2);
      return run.data;
    };
    const auto kernels = [&](Side side) {
      return run_kernels(direct_ ? job_.source.type(side) : Type::float32, count);
    };
    alignas(kLine) float scales[2][kChunk];
    Run values[kChunk / kPanelWidth] = {};
    const auto score = kernels(kKey).score;
    for (Index i = 0; i < keys.size(); i += kPanelWidth) {
      const Run run = run_of(kKey, sequence, head, keys.begin + i, scales[kKey] + i);
      score({run, depth_, queries_, 4 * depth_, softmax_.scores[0] + i, sizeof softmax_.scores[0],
             ahead(kValue, keys.begin + i)});
    }
    const bool scaled = direct_ && size_of(job_.source.type(kKey)) == 1;
    for (Index i = 0; direct_ && i < keys.size(); i += kPanelWidth)
      values[i / kPanelWidth] = run_of(kValue, sequence, head, keys.begin + i, scales[kValue] + i);
    for (Index r = 0; r < count; ++r) {
      const auto finish = [&, scale = job_.step.scale](const float* sums, Index key) {
        const Floats x = read<Floats>(sums) * scale;
        return scaled ? x * read<Floats>(scales[kKey] + key - keys.begin) : x;
      };
      softmax_.weigh(r, keys, masks_[r], gathered[r], width_, finish,
                     scaled ? scales[kValue] : nullptr);
    }
    const auto gather = kernels(kValue).gather;
    for (Index i = 0; i < keys.size(); i += kPanelWidth) {
      const Run run = direct_ ? values[i / kPanelWidth]
                              : run_of(kValue, sequence, head, keys.begin + i, nullptr);
      gather({run, width_, reinterpret_cast<const float*>(softmax_.weights[0]) + i,
              sizeof softmax_.weights[0], gathered->values, 4 * width_, ahead(kKey, keys.end + i)});
    }
  }

  void take_queries(Index unit, Range rows) {
    typename Job::Query queries[kRunRows];
    job_.list_queries(unit, rows, queries);
    const Index sequence = job_.sequence_of(unit), head = job_.head_of(unit);
    const bool rotated = job_.source.rotated(sequence, head);
    direct_ = job_.source.has_runs(sequence, head);
    span_ = kNoKeys;
    for (Index r = 0; r < rows.size(); ++r) {
      masks_[r] = job_.mask_of(queries[r]);
      if (r == 0 || !job_.mask.same_for_all_heads() || queries[r].token != queries[r - 1].token)
        span_ = cover(span_, masks_[r].span());
      float* const query = queries_ + r * depth_;
      std::fill(query + job_.depth, query + depth_, 0.f);
      job_.queries(queries[r].sequence, queries[r].head, queries[r].token, query);
      if (rotated) hadamard(query, query, job_.depth);
    }
    unit_ = unit;
    first_row_ = rows.begin;
  }

  // Also copies the run's scales, with zeros for the tokens that it lacks.
  QCOMPILE_INLINE Run run_of(Side side, Index sequence, Index head, Index key,
                             float* scales) const {
    const Range tokens = job_.run_at(sequence, key);
    if (!direct_) return stage(side, sequence, head, tokens);
    const Run run = job_.source.run(side, sequence, head, tokens);
    for (Index i = 0; run.scales && i < kPanelWidth; i += kLanes)
      write(scales + i,
            lane_numbers() < int(run.count - i) ? read<Floats>(run.scales + i) : Floats{});
    return run;
  }

  // For heads that are no whole number of slabs, have an anchor, or still need their rotary
  // embedding.
  Run stage(Side side, Index sequence, Index head, Range tokens) const {
    const Index size = side == kKey ? job_.depth : job_.width,
                slabs = side == kKey ? depth_ : width_;
    job_.source.read_run(side, sequence, head, tokens, staged_);
    for (Index t = kPanelWidth - 1; size != slabs && t >= 0; --t) {
      std::memmove(staged_ + t * slabs, staged_ + t * size, 4 * size);
      std::fill_n(staged_ + t * slabs + size, slabs - size, 0.f);
    }
    return {reinterpret_cast<const char*>(staged_), Type::float32, 4 * slabs, kPanelWidth, nullptr};
  }

  const Job& job_;
  Workspace& workspace_;
  const Index depth_;
  const Index width_;
  float* const staged_;
  float* const queries_;
  bool direct_ = false;
  Index unit_ = -1;
  Index first_row_ = 0;
  Range span_ = kNoKeys;
  MaskRow masks_[kRunRows];
  SoftmaxTile<Float32Dot> softmax_;
};

}  // namespace
}  // namespace qcompile
