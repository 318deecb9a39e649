// Runs a program's steps in one parallel region.
#pragma once

#include "attention/attend.h"
#include "convolution/channel_norm.h"
#include "convolution/denormals.h"
#include "convolution/float_convolution.h"
#include "linear/experts.h"
#include "linear/float_linear.h"
#include "linear/lookup.h"
#include "rows/elementwise.h"
#include "rows/indexing.h"
#include "rows/reductions.h"
#include "runtime/blocks.h"

namespace qcompile {
namespace {

// A schedule's sizes and addresses, for a block of a call's sequences or for all of them.
class Placement {
 public:
  Placement(const Schedule& schedule, const Call& call, Workspace& workspace)
      : schedule_(schedule),
        call_(call),
        polynomials_(workspace.take<Index>(schedule.polynomials.size())),
        geometries_(workspace.take<Geometry>(schedule.layouts.size())),
        addresses_(workspace.take<std::uintptr_t>(schedule.given + schedule.team_bytes.size() +
                                                  schedule.block_bytes.size())) {
    std::copy(call.addresses.begin(), call.addresses.end(), addresses_);
    evaluate(0);
  }

  Index operator()(Size size) const { return size.constant + polynomials_[size.polynomial]; }

  // Returns whether every view has elements.
  bool select(Range sequences) {
    evaluate(sequences.size());
    bool is_full = true;
    Geometry* geometry = geometries_;
    for (const Layout& layout : schedule_.layouts) {
      const Index size = size_of(layout.type);
      geometry->type = layout.type;
      geometry->rank = layout.shape.size();
      geometry->offset =
          ((*this)(layout.offset) + sequences.begin * (*this)(layout.advance)) * size;
      for (int dim = 0; dim < geometry->rank; ++dim) {
        is_full &= (geometry->shape[dim] = (*this)(layout.shape[dim])) > 0;
        geometry->strides[dim] = (*this)(layout.strides[dim]) * size;
      }
      ++geometry;
    }
    return is_full;
  }

  void allocate_for_team(Workspace& workspace) {
    allocate(schedule_.team_bytes, schedule_.given, workspace);
  }
  void allocate_for_block(Workspace& workspace) {
    allocate(schedule_.block_bytes, first_of_block(), workspace);
  }
  void join(const Placement& team) { std::copy_n(team.addresses_, first_of_block(), addresses_); }

  Frame frame(Team team, Watchdog& watchdog) const {
    return {team, watchdog, polynomials_, geometries_, addresses_, call_.is_packed};
  }

 private:
  Index first_of_block() const { return schedule_.given + schedule_.team_bytes.size(); }

  // Unsigned, since an estimate of work may overflow.
  void evaluate(Index sequences) {
    Index* value = polynomials_;
    for (const auto& terms : schedule_.polynomials) {
      std::uint64_t sum = 0;
      for (const auto& term : terms) {
        std::uint64_t product = term[0];
        for (std::size_t i = 1; i < term.size(); ++i)
          product *= term[i] < schedule_.symbols ? call_.symbols[term[i]] : sequences;
        sum += product;
      }
      *value++ = sum;
    }
  }

  void allocate(const std::vector<Size>& sizes, Index first, Workspace& workspace) {
    Index total = 0;
    for (const Size size : sizes) total += round_up((*this)(size), kCacheLine);
    auto next = reinterpret_cast<std::uintptr_t>(workspace.take<char>(total));
    for (const Size size : sizes)
      addresses_[first++] = std::exchange(next, next + round_up((*this)(size), kCacheLine));
  }

  const Schedule& schedule_;
  const Call& call_;
  Index* const polynomials_;
  Geometry* const geometries_;
  std::uintptr_t* const addresses_;
};

// After a phase's last linear step comes its first, for the next block or the next call.
Ahead weights_after(const Step& step, const Phase& phase, const Frame& frame) {
  for (const Step* next = &step;;) {
    next = next == &phase.steps.back() ? &phase.steps.front() : next + 1;
    if (const auto* linear = std::get_if<Linear>(next))
      return LinearShare(*linear, frame).prepare();
  }
}

void run_steps(const Phase& phase, const Frame& frame, double* seconds) {
  for (const Step& step : phase.steps) {
    if (frame.is_interrupted()) throw Interrupted{};
    const auto start = seconds ? Clock::now() : Clock::time_point{};
    const auto run = [&](const auto& kind) {
      if constexpr (std::is_same_v<decltype(kind), const Linear&>) {
        const auto mode = kind.patches ? std::make_optional<WithoutDenormals>() : std::nullopt;
        LinearShare(kind, frame).run(weights_after(step, phase, frame));
      } else {
        run_step(kind, frame);
        frame.team.wait();
      }
    };
    std::visit(run, step);
    if (seconds) *seconds++ += std::chrono::duration<double>(Clock::now() - start).count();
  }
}

bool run(const Schedule& schedule, const Call& call) {
  Workspace workspace;
  Placement whole(schedule, call, workspace);
  const Range sequences{0, whole(schedule.sequences)};
  if (!whole.select(sequences)) return false;
  // Waking the other threads takes a few microseconds, as do this many multiplications on one.
  const int threads = std::uint64_t(whole(schedule.work)) >= 1 << 20 ? call.threads : 1;
  for (std::size_t i = 0; i < schedule.output_bytes.size(); ++i)
    ask_for_huge_pages(reinterpret_cast<void*>(call.addresses[i]), whole(schedule.output_bytes[i]));
  whole.allocate_for_team(workspace);

  Watchdog watchdog(call);
  const auto run_block = [&](const Phase& phase, Range block, double* seconds) {
    Workspace own;
    Placement placement(schedule, call, own);
    placement.select(block);
    placement.join(whole);
    placement.allocate_for_block(own);
    run_steps(phase, placement.frame(Team{}, watchdog), seconds);
  };
  run_team(threads, [&](const Team& team) {
    double* seconds = team.index == 0 ? call.seconds : nullptr;
    const Frame frame = whole.frame(team, watchdog);
    bool has_block_memory = false;
    for (const Phase& phase : schedule.phases) {
      if (const auto blocks = independent_blocks(phase, sequences.size(), frame); !blocks.empty()) {
        team.deal(blocks.size(), [&](Index i) { run_block(phase, blocks[i].sequences, seconds); });
        team.wait([&] { watchdog.poll(); });
      } else {
        if (whole(phase.tokens) > 0 && !std::exchange(has_block_memory, true)) {
          if (team.index == 0) whole.allocate_for_block(workspace);
          team.wait();
        }
        run_steps(phase, frame, seconds);
      }
      if (seconds) seconds += phase.steps.size();
    }
  });
  if (watchdog.is_set()) throw Interrupted{};
  return true;
}

}  // namespace
}  // namespace qcompile
