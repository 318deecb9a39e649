// Attention for a few queries, where reading the keys and values once is most of the work.
//
// The threads share each head's chunks of keys and tiles of rows. Chunks are cut at fixed positions
// and merged in order, so a result depends on neither the threads nor the other queries.
#pragma once

#include "attention/chunk.h"

namespace qcompile {
namespace {

template <class Source>
class DecodeAttention {
 public:
  using Job = AttentionJob<Source>;

  DecodeAttention(const Job& job, Workspace& workspace)
      : job_(job),
        workspace_(workspace),
        kernel_(job, workspace),
        chunks_(chunks_for(job.key_length)),
        tiles_(ceil_div(job.rows, kRunRows)) {}

  void run() {
    const Team& team = job_.frame.team;
    if (chunks_ == 1) {
      allocate(job_.rows, Team{});
      return for_own_tasks([&](const ChunkTask& task, const ChunkTask& next) {
        attend(task, next, task.rows.begin);
        finish(task.unit, task.rows, 0);
      });
    }
    allocate(job_.units() * chunks_ * job_.rows, team);
    for_own_tasks([&](const ChunkTask& task, const ChunkTask& next) {
      attend(task, next, (task.unit * chunks_ + task.chunk) * job_.rows + task.rows.begin);
    });
    team.wait();
    const Range own = team.share(job_.units() * job_.rows);
    for (Index unit = own.begin / job_.rows; unit * job_.rows < own.end; ++unit) {
      const Range rows = own.shifted(-unit * job_.rows).within({0, job_.rows});
      finish(unit, rows, unit * chunks_ * job_.rows);
    }
    // The first thread's memory must outlive the others' reads.
    team.wait();
  }

 private:
  // Setting a tile up for a chunk takes as long as this many keys.
  static constexpr Index kChunkCost = 16;

  static Index chunks_for(Index keys) { return std::max<Index>(ceil_div(keys, kChunk), 1); }

  void allocate(Index count, const Team& owners) {
    const Index size = count * (sizeof(Gathered) + 4 * kernel_.width);
    sums_ = reinterpret_cast<float*>(
        owners.broadcast(workspace_.take<char>(owners.index == 0 ? size : 0)));
    gathered_ = reinterpret_cast<Gathered*>(sums_ + count * kernel_.width);
  }

  // Gives `body` each task of this thread, and the one after it. The threads get equally many keys,
  // however the sequences differ in length, padding or window.
  template <class Body>
  void for_own_tasks(Body body) const {
    const Index sequences = job_.queries.sequences, heads = job_.source.heads();
    Range* const spans = workspace_.take<Range>(sequences);
    const auto unit_cost = [&](Index sequence) {
      return tiles_ *
             (spans[sequence].size() + kChunkCost * chunks_for(job_.mask.length(sequence)));
    };
    Index total = 0;
    for (Index sequence = 0; sequence < sequences; ++sequence) {
      spans[sequence] = as_window(job_.mask.row(sequence, 0, job_.queries.tokens - 1)).span();
      total += heads * unit_cost(sequence);
    }
    const Range own = job_.frame.team.share(total);
    std::optional<ChunkTask> held;
    for (Index unit = 0, done = 0; done < own.end; ++unit) {
      const Index sequence = job_.sequence_of(unit);
      if (done + unit_cost(sequence) <= own.begin) {
        done += unit_cost(sequence);
        continue;
      }
      for (Index chunk = 0; chunk < chunks_for(job_.mask.length(sequence)); ++chunk) {
        const Range keys = spans[sequence].within({chunk * kChunk, (chunk + 1) * kChunk});
        const Index cost = std::max<Index>(keys.size(), 0) + kChunkCost;
        const auto rows_before = [&](Index mark) {
          return std::clamp<Index>((mark - done + cost / 2) / cost * kRunRows, 0, job_.rows);
        };
        const ChunkTask task{unit, chunk, {rows_before(own.begin), rows_before(own.end)}};
        done += tiles_ * cost;
        if (task.rows.size() == 0) continue;
        if (held) body(*held, task);
        held = task;
      }
    }
    if (held) body(*held, *held);
  }

  void attend(const ChunkTask& task, const ChunkTask& next, Index first) {
    for (Index i = first; i < first + task.rows.size(); ++i)
      gathered_[i].values = sums_ + i * kernel_.width;
    kernel_.attend(task, next, gathered_ + first);
  }

  // Merges the chunks of some rows. The unit's entries start at `first`.
  void finish(Index unit, Range rows, Index first) const {
    const Index chunks = chunks_for(job_.mask.length(job_.sequence_of(unit)));
    auto query = job_.query_at(unit, rows.begin);
    for (Index r = rows.begin; r < rows.end; ++r, query = job_.after(query, job_.head_of(unit))) {
      Gathered* const parts = gathered_ + first + r;
      float peak = parts->peak;
      for (Index chunk = 1; chunk < chunks; ++chunk)
        peak = std::max(peak, parts[chunk * job_.rows].peak);
      parts->raise_peak(peak, kernel_.width);
      for (Index chunk = 1; chunk < chunks; ++chunk)
        parts->add(parts[chunk * job_.rows], kernel_.width);
      job_.finish(query, *parts);
    }
  }

  const Job& job_;
  Workspace& workspace_;
  ChunkAttention<Source> kernel_;
  const Index chunks_;
  const Index tiles_;
  float* sums_ = nullptr;
  Gathered* gathered_ = nullptr;
};

}  // namespace
}  // namespace qcompile
