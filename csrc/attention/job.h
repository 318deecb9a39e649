// What both attention kernels know about a step.
#pragma once

#include "attention/pages.h"
#include "attention/softmax.h"

namespace qcompile {
namespace {

// The query heads that share a key head are rows of one product, in token order.
template <class Source>
struct AttentionJob {
  AttentionJob(const Attention& step, const Source& source, const Frame& frame)
      : step(step),
        source(source),
        frame(frame),
        queries(step.query, frame),
        key_length(frame.number(step.key_length)),
        mask(step.masking, key_length, source.lengths(), queries.tokens, frame),
        group(queries.count / source.heads()),
        rows(queries.tokens * group),
        depth(queries.padded),
        value_size(source.size(kValue)),
        width(round_up(value_size, kPanelWidth)),
        outputs(frame.heads(step.output)) {}

  const Attention& step;
  const Source& source;
  const Frame& frame;
  const HeadReader queries;
  const Index key_length;
  const Mask mask;
  const Index group;
  const Index rows;
  const Index depth;
  const Index value_size;
  const Index width;
  const HeadRows outputs;

  struct Query {
    Index sequence;
    Index head;
    Index token;
  };

  // `unit` counts key heads across sequences.
  Index sequence_of(Index unit) const { return unit / source.heads(); }
  Index head_of(Index unit) const { return unit % source.heads(); }
  Index units() const { return queries.sequences * source.heads(); }
  Range run_at(Index sequence, Index key) const {
    return {key, std::min(key + kPanelWidth, mask.length(sequence))};
  }

  Query query_at(Index unit, Index row) const {
    return {sequence_of(unit), head_of(unit) * group + row % group, row / group};
  }

  // The next row's, without a division.
  QCOMPILE_INLINE Query after(Query query, Index key_head) const {
    if (query.head + 1 < (key_head + 1) * group)
      return {query.sequence, query.head + 1, query.token};
    return {query.sequence, key_head * group, query.token + 1};
  }

  // Drops the tiles at either end that have no wanted query. Whole tiles keep each query's
  // neighbours, and so its bits.
  Range wanted_part(Index unit, Range range) const {
    if (!step.wanted) return range;
    const char* const marks = frame.row(*step.wanted, sequence_of(unit)).data;
    Index first = range.begin, end = range.end;
    while (first < end && !marks[first / group]) ++first;
    while (first < end && !marks[(end - 1) / group]) --end;
    if (first == end) return {first, first};
    return {first / kTileRows * kTileRows, std::min(round_up(end, kTileRows), range.end)};
  }

  MaskRow mask_of(const Query& query) const {
    return mask.row(query.sequence, query.head, query.token);
  }

  QCOMPILE_INLINE Row output_of(const Query& query) const {
    return outputs.row(query.sequence, query.head, query.token, value_size);
  }

  QCOMPILE_INLINE void finish(const Query& query, Gathered& gathered) const {
    if (step.sinks) gathered.add_sink(frame.vector(*step.sinks).at(query.head)[0], width);
    gathered.finish(output_of(query), step.masking.nan_if_empty);
  }
};

Range cover(Range a, Range b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }
constexpr Range kNoKeys{std::numeric_limits<Index>::max(), 0};

}  // namespace
}  // namespace qcompile
