// Runs a program's steps in one parallel region.
#pragma once

#include "attention/decode.h"
#include "attention/prefill.h"
#include "linear/linear.h"

namespace qcompile {
namespace {

template <class Source>
void attend(const AttentionStep& step, const Source& source, const Frame& frame) {
  const AttentionJob<Source> job(step, source, frame);
  Workspace workspace;
  // Packing the keys pays only once they serve more than a tile of queries.
  if (frame.length == 1 || job.rows <= kTileRows)
    return DecodeAttention<Source>(job, workspace).run();
  if (step.quantized) return PrefillAttention<HalfDot, Source>(job, workspace).run();
  PrefillAttention<Float32Dot, Source>(job, workspace).run();
}

void run_step(const AttentionStep& step, const Frame& frame) {
  std::visit([&](const auto& keys) { attend(step, source_of(keys, frame), frame); }, step.keys);
}

// After the last linear step comes the first, for the next block of sequences or the next call.
Ahead weights_after(const Step& step, const Program& program, const Frame& frame) {
  for (const Step* next = &step;;) {
    next = next == &program.steps.back() ? &program.steps.front() : next + 1;
    if (const auto* linear = std::get_if<LinearStep>(next)) {
      const LinearShare share(*linear, frame);
      share.prefetch_headers();
      return share.first_weights();
    }
  }
}

void run_steps(const Program& program, const Frame& frame) {
  for (const Step& step : program.steps) {
    const auto run = [&](const auto& kind) {
      if constexpr (std::is_same_v<decltype(kind), const LinearStep&>) {
        LinearShare(kind, frame).run(weights_after(step, program, frame));
      } else {
        run_step(kind, frame);
        frame.team.wait();
      }
    };
    std::visit(run, step);
  }
}

// Sequences do not interact. With enough of them each thread takes whole ones through every step,
// which needs no barrier and keeps the values in its cache. Returns how many such blocks to make,
// or zero if the threads should share each step.
Index independent_blocks(const Call& call) {
  // Fewer tokens than this do not repay reading every weight; more fall out of the cache.
  constexpr Index kFewest = 96, kMost = 192;
  const Index tokens = call.sequences * call.length, threads = call.threads;
  const bool even = 10 * call.sequences >= 9 * round_up(call.sequences, threads);
  if (!even || tokens < kFewest * threads) return 0;
  return std::min(round_up(ceil_div(tokens, kMost), threads), call.sequences);
}

// Waking the other threads takes a few microseconds, as do this many multiplications on one.
bool worth_threads(const Program& program, const Call& call) {
  constexpr Index kWork = 1 << 20;
  const Index tokens = call.sequences * call.length;
  Index work = 0;
  for (const Step& step : program.steps) {
    if (const auto* linear = std::get_if<LinearStep>(&step)) {
      for (const Branch& branch : linear->branches)
        work += (tokens + 4) * linear->input.width * branch.output.width;
    } else if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      work += 8 * (tokens + 4) * attention->output.width * call.numbers[attention->key_length];
    } else {
      work += tokens << 14;
    }
    if (work >= kWork) return true;
  }
  return false;
}

void prepare_outputs(const Program& program, const Frame& frame) {
  for (const Step& step : program.steps) {
    const auto* linear = std::get_if<LinearStep>(&step);
    for (std::size_t i = 0; linear && i < linear->branches.size(); ++i) {
      const Rows& rows = linear->branches[i].output;
      if (!rows.scratch)
        ask_for_huge_pages(frame.address(rows.place),
                           frame.tokens() * rows.width * size_of(rows.type));
    }
  }
}

void run(const Program& program, const Call& call) {
  if (call.sequences == 0 || call.length == 0) return;
  const int threads = worth_threads(program, call) ? call.threads : 1;
  const Index per_sequence = call.length * program.scratch_width;
  const Range sequences{0, call.sequences};
  const Frame whole(call, sequences, nullptr, Team{});
  check_pages(program, whole);
  prepare_outputs(program, whole);

  if (const Index blocks = independent_blocks(call)) {
    std::atomic<Index> next{0};
    run_team(threads, [&](const Team&) {
      Workspace workspace;
      float* scratch = workspace.take<float>(ceil_div(call.sequences, blocks) * per_sequence);
      for (Index block = next++; block < blocks; block = next++) {
        run_steps(program, Frame(call, sequences.part(block, blocks), scratch, Team{}));
      }
    });
  } else {
    Workspace workspace;
    float* scratch = workspace.take<float>(call.sequences * per_sequence);
    run_team(threads,
             [&](const Team& team) { run_steps(program, Frame(call, sequences, scratch, team)); });
  }
}

}  // namespace
}  // namespace qcompile
