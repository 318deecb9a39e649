// Picks attention's kernel.
#pragma once

#include "attention/decode.h"
#include "attention/prefill.h"

namespace qcompile {
namespace {

// A token and 16 guesses. Up to here, packing the keys would not pay either.
constexpr Index kLongestChain = 17;

template <class Source>
void attend(const Attention& step, const Source& source, const Frame& frame) {
  const AttentionJob<Source> job(step, source, frame);
  source.check(step.masking.causal == Causal::from_end ? job.queries.tokens : 0);
  Workspace workspace;
  if (job.queries.tokens <= kLongestChain || frame.is_packed)
    return DecodeAttention<Source>(job, workspace).run();
  if (step.quantized) return PrefillAttention<false, Source>(job, workspace).run();
  PrefillAttention<true, Source>(job, workspace).run();
}

void run_step(const Attention& step, const Frame& frame) {
  std::visit([&](const auto& keys) { attend(step, source_of(keys, frame), frame); }, step.keys);
}

}  // namespace
}  // namespace qcompile
