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

  void list_queries(Index unit, Range range, Query* list) const {
    const Index first_head = head_of(unit) * group;
    Query query{sequence_of(unit), first_head + range.begin % group, range.begin / group};
    for (Index i = 0; i < range.size(); ++i) {
      list[i] = query;
      if (++query.head == first_head + group) query = {query.sequence, first_head, query.token + 1};
    }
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

// The whole panels that cover both ranges.
Range cover(Range a, Range b) {
  return {std::min(a.begin, b.begin / kPanelWidth * kPanelWidth),
          std::max(a.end, round_up(b.end, kPanelWidth))};
}
constexpr Range kNoKeys{std::numeric_limits<Index>::max(), 0};

}  // namespace
}  // namespace qcompile
