// Attention for a few queries, where reading the keys and values once is all the work.
//
// Long contexts are cut into chunks for the threads. The cuts do not depend on the thread count,
// so neither does the result.
#pragma once

#include "attention_job.h"

namespace qcompile {
namespace {

template <class Dot, class Source>
class DecodeAttention {
 public:
  using Job = AttentionJob<Source>;

  DecodeAttention(const Job& job, Workspace& workspace)
      : job_(job),
        workspace_(workspace),
        row_size_(round_up(job.depth * Element::kSize, sizeof(Ints))),
        staged_(workspace.take<float>(kPanelWidth * std::max(job.depth, job.width))),
        queries_(workspace.take<char>((kTileRows + kPanelWidth) * row_size_)),
        keys_(queries_ + kTileRows * row_size_),
        values_(kChunk, job.width, workspace),
        softmax_(job.step.soft_cap) {
    std::fill_n(queries_, (kTileRows + kPanelWidth) * row_size_, 0);
  }

  void run() {
    const Team& team = job_.frame.team;
    const Index chunks = std::max<Index>(ceil_div(job_.key_length, kChunk), 1), rows = job_.rows;
    const Index count = job_.units() * chunks * rows;
    const Index size = count * (sizeof(Gathered) + 4 * job_.width);
    char* memory = workspace_.take<char>(chunks == 1 || team.index == 0 ? size : 0);
    if (chunks > 1) memory = team.broadcast(memory);
    float* const sums = reinterpret_cast<float*>(memory);
    Gathered* const gathered = reinterpret_cast<Gathered*>(sums + count * job_.width);

    const Range tasks = team.share(job_.units() * chunks);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      for (Index r = task * rows; r < (task + 1) * rows; ++r) {
        gathered[r].values = sums + r * job_.width;
        gathered[r].reset(job_.width);
      }
      for (Index r = 0; r < rows; r += kTileRows) {
        attend(task / chunks, {r, std::min(r + kTileRows, rows)}, task % chunks * kChunk,
               gathered + task * rows + r);
      }
    }

    if (chunks > 1) team.wait();
    const Range units = team.share(job_.units());
    for (Index unit = units.begin; unit < units.end; ++unit) {
      for (Index r = 0; r < rows; ++r) {
        Gathered* const first = gathered + unit * chunks * rows + r;
        for (Index chunk = 1; chunk < chunks; ++chunk)
          first->merge(first[chunk * rows], job_.width);
        typename Job::Query query;
        job_.list_queries(unit, {r, r + 1}, &query);
        job_.finish(query, *first);
      }
    }
    // The first thread's memory must outlive the others' reads.
    if (chunks > 1) team.wait();
  }

 private:
  using Element = typename Dot::Element;

  // One chunk's values, as floats, fit in the L1 cache.
  static constexpr Index kChunk = 256;
  static constexpr Index kFetchAhead = 2 * kPanelWidth;

  void attend(Index unit, Range rows, Index first_key, Gathered* gathered) {
    typename Job::Query queries[kTileRows];
    MaskRow masks[kTileRows];
    const Index count = rows.size(), sequence = job_.sequence_of(unit), head = job_.head_of(unit);
    const Range keys{first_key,
                     round_up(std::min(first_key + kChunk, job_.key_length), kPanelWidth)};
    if (keys.size() == 0) return;
    job_.list_queries(unit, rows, queries);
    for (Index r = 0; r < count; ++r) {
      masks[r] = job_.mask_of(queries[r]);
      job_.queries(sequence, queries[r].head, queries[r].token, staged_);
      if (job_.source.rotated()) rotate(staged_, staged_, job_.depth);
      narrow(staged_, queries_ + r * row_size_);
    }

    for (Index key = keys.begin; key < keys.end; key += kPanelWidth) {
      if (key + kFetchAhead < job_.key_length) {
        for (const Side side : {kKey, kValue})
          job_.source.prefetch_run(side, sequence, head, key + kFetchAhead);
      }
      job_.source.read_run(kKey, sequence, head, job_.run_at(key), staged_);
      for (Index k = 0; k < kPanelWidth; ++k)
        narrow(staged_ + k * job_.depth, keys_ + k * row_size_);
      for (Index r = 0; r < count; ++r)
        score_run(queries_ + r * row_size_, softmax_.scores[r] + key - keys.begin);
      job_.source.read_run(kValue, sequence, head, job_.run_at(key), staged_);
      values_.set_run(key - keys.begin, staged_);
    }
    for (Index r = 0; r < count; ++r) {
      softmax_.weigh(r, keys, masks[r], gathered[r], job_.width,
                     [scale = job_.step.scale](const float* sums, Index) {
                       return read<Floats>(sums) * scale;
                     });
    }
    softmax_.gather(count, {0, keys.size()}, values_, gathered->values);
  }

  QCOMPILE_INLINE void narrow(const float* row, char* to) const {
    const Index depth = job_.depth;
    for (Index i = 0; i < depth; i += kLanes)
      Element::store(to + i * Element::kSize, read<Floats>(row + i));
  }

  void score_run(const char* query, float* scores) const {
    const Index size = row_size_;
    for (Index first = 0; first < kPanelWidth; first += kLanes) {
      Floats sums[kLanes] = {};
      for (Index i = 0; i < size; i += sizeof(Ints)) {
        const Ints words = read<Ints>(query + i);
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k)
          sums[k] = Dot::dot(sums[k], words, read<Ints>(keys_ + (first + k) * size + i));
      }
      write(scores + first, sum_each(sums));
    }
  }

  const Job& job_;
  Workspace& workspace_;
  const Index row_size_;
  float* const staged_;
  char* const queries_;
  char* const keys_;
  const ValuePanels<Dot> values_;
  SoftmaxTile<Dot> softmax_;
};

}  // namespace
}  // namespace qcompile
