// A copy that swaps the last two dimensions, as between channels first and channels last. Strips
// would use one element of each cache line that they read.
#pragma once

#include "rows/strips.h"

namespace qcompile {
namespace {

template <int kFirst, int... kLane>
QCOMPILE_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kFirst + kLane / 2 + kLane % 2 * kLanes)...>(a, b);
}

QCOMPILE_INLINE void transpose_square(const char* from, Index from_stride, char* to,
                                      Index to_stride) {
  Floats x[kLanes], y[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) x[i] = read<Floats>(from + i * from_stride);
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      y[2 * i] = interleave<0>(x[i], x[i + kLanes / 2], EachLane{});
      y[2 * i + 1] = interleave<kLanes / 2>(x[i], x[i + kLanes / 2], EachLane{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) x[i] = y[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) write(to + i * to_stride, x[i]);
}

// Returns false, having done nothing, unless the step is such a copy of float32.
bool run_transposing(const Elementwise& step, const Frame& frame) {
  const auto* input = std::get_if<View>(&step.operands.front());
  if (step.operation != Operation::copy || !input) return false;
  const Geometry &from = frame[*input], &to = frame[step.output];
  const int row = to.rank - 2, column = to.rank - 1;
  if (row < 0 || from.type != Type::float32 || to.type != Type::float32 || !step.in_float ||
      from.strides[row] != 4 || to.strides[column] != 4 ||
      std::min(to.shape[row], to.shape[column]) < kLanes)
    return false;

  // A thread takes blocks that fit the L1 cache. The last square of a block may overlap another.
  constexpr Index kSide = 32;
  const Index down = std::max<Index>(to.shape[row] / kSide, 1),
              across = std::max<Index>(to.shape[column] / kSide, 1);
  const auto part = [](Index index, Index count, Index size) {
    return Range{index * kSide, index + 1 == count ? size : (index + 1) * kSide};
  };
  Index count = down * across;
  for (int dim = 0; dim < row; ++dim) count *= to.shape[dim];
  const Range tasks = share_of(frame, count, kSide * kSide);
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    Index position[kMostDimensions] = {}, rest = task / across / down;
    for (int dim = row - 1; dim >= 0; rest /= to.shape[dim--]) position[dim] = rest % to.shape[dim];
    const char* const source = strip_at(frame, *input, position).data;
    char* const target = strip_at(frame, step.output, position).data;
    const Range rows = part(task / across % down, down, to.shape[row]),
                columns = part(task % across, across, to.shape[column]);
    for (Index top = rows.begin; top < rows.end; top += kLanes) {
      for (Index left = columns.begin; left < columns.end; left += kLanes) {
        const Index i = std::min(top, rows.end - kLanes), j = std::min(left, columns.end - kLanes);
        transpose_square(source + 4 * i + j * from.strides[column], from.strides[column],
                         target + i * to.strides[row] + 4 * j, to.strides[row]);
      }
    }
  }
  return true;
}

}  // namespace
}  // namespace qcompile
