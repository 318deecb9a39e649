// Attention of a few queries to one chunk of one head's keys.
//
// A query gets the bits that it would get alone. Its softmax covers only its own span of keys, and
// it reads no value outside that span, so not even a NaN in a later token reaches it.
#pragma once

#include "attention/job.h"

namespace qcompile {
namespace {

// Some of a unit's rows, and the keys of one chunk.
struct ChunkTask {
  Index unit;
  Index chunk;
  Range rows;
};

// The same mask without its booleans, if they hide only a run of first keys, as padding does.
// Reading their last, partial vector takes as long as multiplying a few dozen keys.
QCOMPILE_INLINE MaskRow as_window(MaskRow mask) {
  if (!mask.keep) return mask;
  Index first = 0;
  while (first + kLanes <= mask.end && !any(load_bytes(mask.keep + first) != 0)) first += kLanes;
  while (first < mask.end && !mask.keep[first]) ++first;
  if (std::memchr(mask.keep + first, 0, mask.end - first)) return mask;
  mask.keep = nullptr;
  mask.window = {std::max(mask.window.begin, first), std::max(mask.window.end, first)};
  return mask;
}

template <class Source>
class ChunkAttention {
 public:
  using Job = AttentionJob<Source>;

  ChunkAttention(const Job& job, Workspace& workspace)
      : width(round_up(job.width, kSlab)),
        job_(job),
        depth_(round_up(job.depth, kSlab)),
        staged_(workspace.take<float>(kChunk * (depth_ + width))),
        queries_(workspace.take<float>(job.rows * depth_)),
        sights_(workspace.take<Sight>(job.rows)),
        rows_(workspace.take<QueryRow>(job.rows)) {}

  const Index width;

  // `gathered` has one entry for each of the task's rows, and their values lie side by side.
  void attend(const ChunkTask& task, const ChunkTask& next, Gathered* gathered) {
    if (task.unit != unit_) take_queries(task.unit);
    const Range chunk = keys_of(task);
    Range seen = kNoKeys;
    for (Index r = task.rows.begin; r < task.rows.end; ++r) {
      gathered[r - task.rows.begin].reset(width);
      seen = cover(seen, rows_[r].sight->span);
    }
    if ((seen = seen.within(chunk)).size() <= 0) return;

    // While the keys are multiplied their values are fetched, and then the next chunk's keys.
    const Runs keys = runs_of(kKey, chunk, seen), values = runs_of(kValue, chunk, seen);
    const bool looks_ahead = direct_ && keys_of(next).size() > 0;
    const Runs ahead = looks_ahead ? locate(kKey, next.unit, keys_of(next)) : keys;
    for (Index r = task.rows.begin; r < task.rows.end; r += kRunRows) {
      attend_tile({r, std::min(r + kRunRows, task.rows.end)}, chunk, keys, values, ahead,
                  gathered + r - task.rows.begin);
    }
  }

 private:
  static constexpr Index kScoresStride = kChunk + kPanelWidth;

  // Which keys a query sees. The heads of a token usually share one.
  struct Sight {
    MaskRow mask;
    Range span;

    QCOMPILE_INLINE void set(MaskRow given) {
      mask = as_window(given);
      span = mask.span();
      mask.end_at(span.end);
    }
  };

  struct QueryRow {
    const Sight* sight;
    float factor;  // What its products with the keys still need.
  };

  Range keys_of(const ChunkTask& task) const {
    const Index length = job_.mask.length(job_.sequence_of(task.unit));
    return {task.chunk * kChunk, std::min((task.chunk + 1) * kChunk, length)};
  }

  void take_queries(Index unit) {
    const Index sequence = job_.sequence_of(unit), head = job_.head_of(unit);
    const bool rotated = job_.source.rotated(sequence, head);
    const bool has_sights =
        job_.mask.same_for_all_heads() && unit_ >= 0 && job_.sequence_of(unit_) == sequence;
    unit_ = unit;
    direct_ = job_.source.has_runs(sequence, head);
    for (const Side side : {kKey, kValue}) {
      kernels_[side] = run_kernels(direct_ ? job_.source.type(side) : Type::float32, depth_,
                                   job_.step.quantized);
    }
    typename Job::Query query{sequence, head * job_.group, 0};
    for (Index r = 0; r < job_.rows; ++r, query = job_.after(query, head)) {
      QueryRow& row = rows_[r];
      if (query.head > head * job_.group && job_.mask.same_for_all_heads()) {
        row.sight = rows_[r - 1].sight;
      } else {
        row.sight = sights_ + r;
        if (!has_sights) sights_[r].set(job_.mask_of(query));
      }
      float* const values = queries_ + r * depth_;
      std::fill(values + job_.depth, values + depth_, 0.f);
      job_.queries(sequence, query.head, query.token, values);
      if (rotated) hadamard(values, values, job_.depth);
      row.factor =
          job_.step.scale * kernels_[kKey]->unit * kernels_[kKey]->round(values, {0, depth_});
    }
  }

  Runs locate(Side side, Index unit, Range keys) const {
    return job_.source.locate(side, job_.sequence_of(unit), job_.head_of(unit), keys);
  }

  // Copies heads that are no whole number of slabs, have an anchor, or still need their rotary
  // embedding.
  Runs runs_of(Side side, Range chunk, Range seen) const {
    if (direct_) return locate(side, unit_, chunk);
    const Index size = side == kKey ? job_.depth : job_.width,
                slabs = side == kKey ? depth_ : width;
    const Index sequence = job_.sequence_of(unit_);
    float* const staged = staged_ + (side == kKey ? 0 : kChunk * depth_);
    for (Index key = seen.aligned(kRun).begin; key < seen.end; key += kRun) {
      float* const run = staged + (key - chunk.begin) * slabs;
      job_.source.read_run(side, sequence, job_.head_of(unit_), job_.run_at(sequence, key), run);
      for (Index t = kRun - 1; size != slabs && t >= 0; --t) {
        std::memmove(run + t * slabs, run + t * size, 4 * size);
        std::fill_n(run + t * slabs + size, slabs - size, 0.f);
      }
    }
    return Runs::evenly(reinterpret_cast<char*>(staged), Type::float32, 4 * slabs, chunk.size());
  }

  void attend_tile(Range rows, Range chunk, const Runs& keys, const Runs& values, const Runs& ahead,
                   Gathered* gathered) {
    const Index count = rows.size();
    Range spans[kRunRows], any = kNoKeys;
    for (Index r = 0; r < count; ++r) {
      const Range span = rows_[rows.begin + r].sight->span.within(chunk);
      spans[r] = span.size() > 0 ? span.shifted(-chunk.begin) : Range{0, 0};
      if (span.size() > 0) any = cover(any, spans[r]);
    }
    if (any.size() <= 0) return;
    kernels_[kKey]->score[count - 1]({keys, any.aligned(kLanes), depth_,
                                      queries_ + rows.begin * depth_, depth_, scores_[0],
                                      kScoresStride, values});
    float factors[kRunRows];
    for (Index r = 0; r < count; ++r) {
      factors[r] = weigh(rows_[rows.begin + r], scores_[r], spans[r].aligned(kLanes), chunk.begin,
                         keys, values, gathered[r]);
      spans[r] = spans[r].aligned(kernels_[kValue]->tokens_per_word);
    }
    gather(count, spans, values, ahead, gathered->values);
    for (Index r = 0; r < count; ++r)
      kernels_[kValue]->finish(gathered[r].values, width, factors[r]);
  }

  // Turns a row's products into its weights, in place, and returns what their sums still need.
  QCOMPILE_INLINE float weigh(const QueryRow& row, float* scores, Range tokens, Index first_key,
                              const Runs& keys, const Runs& values, Gathered& gathered) const {
    const bool scaled = size_of(keys.type) == 1;
    const float factor = row.factor, unit = kernels_[kValue]->unit;
    gathered.peak = finish_scores(scores - first_key, tokens.shifted(first_key), row.sight->mask,
                                  job_.step.soft_cap, [&](const float* sums, Index key) {
                                    const Floats x = read<Floats>(sums) * factor;
                                    return scaled ? x * keys.scales_at(key - first_key) : x;
                                  });
    gathered.total = exponentiate<true>(scores, tokens, gathered.peak, [&](Index token, Floats x) {
      // Past the last token a scale may be anything.
      if (scaled) x = x != 0 ? x * (values.scales_at(token) * unit) : x;
      write(scores + token, x);
    });
    return kernels_[kValue]->round(scores, tokens);
  }

  // The rows go together over the tokens that all of them see, and alone over the others.
  void gather(Index count, const Range* spans, const Runs& values, const Runs& ahead,
              float* sums) const {
    const auto add = [&](Index first_row, Index rows, Range tokens) {
      if (tokens.size() <= 0) return;
      kernels_[kValue]->gather[rows - 1]({values, tokens, width, scores_[first_row], kScoresStride,
                                          sums + first_row * width, width, ahead});
    };
    Range all = spans[0];
    for (Index r = 1; r < count; ++r) all = all.within(spans[r]);
    if (all.size() <= 0) all = {0, 0};
    for (Index r = 0; r < count; ++r) add(r, 1, spans[r].within({0, all.begin}));
    add(0, count, all);
    for (Index r = 0; r < count; ++r) add(r, 1, spans[r].within({all.end, kChunk}));
  }

  const Job& job_;
  const Index depth_;
  float* const staged_;
  float* const queries_;
  Sight* const sights_;
  QueryRow* const rows_;
  Index unit_ = -1;
  bool direct_ = false;
  const RunKernels* kernels_[2] = {};
  alignas(kLine) float scores_[kRunRows][kScoresStride];
};

}  // namespace
}  // namespace qcompile
