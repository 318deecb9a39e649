// An MoE's grouped product: a linear step for each expert that has rows.
#pragma once

#include <stdexcept>
#include <string>

#include "linear/linear.h"

namespace qcompile {
namespace {

// One expert's rows, weight and results as the values 0, 1 and 2 of a frame of their own.
class ExpertFrame {
 public:
  ExpertFrame(const Experts& step, const Frame& outer, Team team, Index expert, Range rows)
      : geometries_{outer[step.input], outer[step.weights], outer[step.output]},
        addresses_{outer.addresses[step.input.value], outer.addresses[step.weights.value],
                   outer.addresses[step.output.value]},
        frame_{team, outer.watchdog, outer.polynomials, geometries_, addresses_} {
    geometries_[1].offset += expert * geometries_[1].strides[0];
    for (Geometry* matrix : {&geometries_[0], &geometries_[2]}) {
      matrix->offset += rows.begin * matrix->strides[0];
      matrix->shape[0] = rows.size();
    }
  }
  ExpertFrame(const ExpertFrame&) = delete;

  operator const Frame&() const { return frame_; }

 private:
  Geometry geometries_[3];
  const std::uintptr_t addresses_[3];
  const Frame frame_;
};

void run_step(const Experts& step, const Frame& frame) {
  const Index count = frame[step.ends].shape[0], rows = frame[step.input].shape[0],
              outputs = frame[step.output].shape[1];
  const std::int32_t* const ends = frame.address<std::int32_t>(step.ends);
  if (ends[0] < 0 || !std::is_sorted(ends, ends + count) || ends[count - 1] > rows)
    throw std::invalid_argument("the experts' ends must rise to at most " + std::to_string(rows));
  const auto rows_of = [&](Index expert) {
    return Range{expert ? ends[expert - 1] : 0, ends[expert]};
  };
  Workspace workspace;
  Index *const chosen = workspace.take<Index>(count), chosen_count = 0;
  for (Index expert = 0; expert < count; ++expert) {
    if (rows_of(expert).size() > 0) chosen[chosen_count++] = expert;
  }
  // With few rows each, experts take equally long. A thread that has its own needs no barrier.
  const bool apart = rows <= 2 * chosen_count && chosen_count % frame.team.size == 0;
  const Range own = apart ? frame.team.share(chosen_count) : Range{0, chosen_count};
  const Team team = apart ? Team{} : frame.team;

  const Branch branch{{{1, 1}, {}}, Activation::none, {}, {}, {2, 2}, outputs};
  const Linear linear{{0, 0},        frame[step.input].shape[1], {}, {}, {branch}, step.format,
                      step.wide_peak};
  for (Index i = own.begin; i < own.end; ++i) {
    const Index expert = chosen[i], next = chosen[std::min(i + 1, own.end - 1)];
    const ExpertFrame now(step, frame, team, expert, rows_of(expert)),
        after(step, frame, team, next, rows_of(next));
    if (frame.is_interrupted()) throw Interrupted{};
    LinearShare(linear, now).run(LinearShare(linear, after).prepare());
  }
  for (Index row = ends[count - 1]; frame.team.index == 0 && row < rows; ++row)
    std::memset(frame.row(step.output, row).data, 0, outputs * size_of(frame[step.output].type));
}

}  // namespace
}  // namespace qcompile
