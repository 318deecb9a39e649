// Picks attention's kernel.
#pragma once

#include "attention/decode.h"
#include "attention/prefill.h"

namespace qcompile {
namespace {

template <class Source>
void attend(const Attention& step, const Source& source, const Frame& frame) {
  const AttentionJob<Source> job(step, source, frame);
  source.check(step.masking.causal == Causal::from_end ? job.queries.tokens : 0);
  Workspace workspace;
  // Packing the keys pays only once they serve more than a tile of queries.
  if (job.queries.tokens == 1 || job.rows <= kTileRows)
    return DecodeAttention<Source>(job, workspace).run();
  if (step.quantized) return PrefillAttention<HalfDot, Source>(job, workspace).run();
  PrefillAttention<Float32Dot, Source>(job, workspace).run();
}

void run_step(const Attention& step, const Frame& frame) {
  std::visit([&](const auto& keys) { attend(step, source_of(keys, frame), frame); }, step.keys);
}

}  // namespace
}  // namespace qcompile
