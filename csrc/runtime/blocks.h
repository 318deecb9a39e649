// With enough sequences each thread takes whole ones through every step of a phase, which needs no
// barrier and keeps the values in its cache.
#pragma once

#include <algorithm>
#include <vector>

#include "rows/wanted.h"
#include "runtime/schedule.h"

namespace qcompile {
namespace {

// Consecutive sequences, and how many wanted tokens they have.
struct SequenceBlock {
  Range sequences;
  Index tokens;
};

// Makes each cut at the edge of a sequence that is nearest to an even one.
template <class TokensOf>
std::vector<SequenceBlock> cut_evenly(Index sequences, Index tokens, Index count,
                                      TokensOf tokens_of) {
  std::vector<SequenceBlock> blocks;
  for (Index sequence = 0, before = 0, last_part = -1; sequence < sequences; ++sequence) {
    const Index own = tokens_of(sequence),
                part = std::min((2 * before + own) * count / (2 * tokens), count - 1);
    if (std::exchange(last_part, part) != part) blocks.push_back({{sequence, sequence}, 0});
    blocks.back().sequences.end += 1;
    blocks.back().tokens += own;
    before += own;
  }
  return blocks;
}

// The tokens of the thread that ends last, if each block goes to the first that is free.
Index longest_share(const std::vector<SequenceBlock>& blocks, int threads) {
  std::vector<Index> shares(threads);
  for (const SequenceBlock& block : blocks)
    *std::min_element(shares.begin(), shares.end()) += block.tokens;
  return *std::max_element(shares.begin(), shares.end());
}

// The blocks, largest first, or none if the threads should share each step.
std::vector<SequenceBlock> independent_blocks(const Phase& phase, Index sequences,
                                              const Frame& frame) {
  // Fewer tokens than this do not repay reading every weight; more fall out of the cache.
  constexpr Index kFewest = 96, kMost = 192;
  const int threads = frame.team.size;
  const Index rows = frame.number(phase.tokens), length = rows / sequences;
  const char* const marks = phase.wanted ? frame.address(*phase.wanted) : nullptr;
  const Index tokens = marks ? count_marked(marks, rows) : rows;
  if (tokens < kFewest * threads || frame.is_packed) return {};
  auto blocks = cut_evenly(
      sequences, tokens, round_up(ceil_div(tokens, kMost), threads), [&](Index sequence) {
        return marks ? count_marked(marks + sequence * length, length) : length;
      });
  std::stable_sort(blocks.begin(), blocks.end(),
                   [](const auto& a, const auto& b) { return a.tokens > b.tokens; });
  if (10 * tokens < 9 * threads * longest_share(blocks, threads)) return {};
  return blocks;
}

}  // namespace
}  // namespace qcompile
