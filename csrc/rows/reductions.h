// Steps that work along one dimension: pooling, and the parts of an MoE's router.
#pragma once

#include <cmath>
#include <numeric>

#include "rows/norm.h"
#include "rows/strips.h"

namespace qcompile {
namespace {

// A long sum of floats would drift, and one of integers wraps.
template <class Number>
using Total = std::conditional_t<std::is_integral_v<Number>, std::uint64_t, double>;

// Pools strips, element by element.
template <class Number>
class Pool {
 public:
  Pool(Reduction reduction, Index count) : reduction_(reduction), count_(count) {
    std::fill_n(totals_, count, 0);
    std::fill_n(peaks_, count,
                std::is_integral_v<Number> ? std::numeric_limits<Number>::min()
                                           : -std::numeric_limits<Number>::infinity());
  }

  void add(Strip strip, Index count) {
    Number buffer[kStrip];
    const Number* const x = strip.load(count, buffer);
    if (reduction_ == Reduction::amax) {
      for (Index i = 0; i < count; ++i) peaks_[i] = higher(x[i], peaks_[i]);
    } else if (reduction_ == Reduction::norm) {
      for (Index i = 0; i < count; ++i) totals_[i] += Total<Number>(x[i]) * x[i];
    } else {
      for (Index i = 0; i < count; ++i) totals_[i] += x[i];
    }
  }

  // Pools the elements with each other too.
  void collapse() {
    totals_[0] = std::accumulate(totals_, totals_ + count_, Total<Number>{});
    peaks_[0] = std::accumulate(peaks_, peaks_ + count_, peaks_[0], higher);
    count_ = 1;
  }

  void store(Strip output, Index length) {
    for (Index i = 0; reduction_ != Reduction::amax && i < count_; ++i) {
      peaks_[i] = reduction_ == Reduction::sum    ? Number(totals_[i])
                  : reduction_ == Reduction::mean ? Number(totals_[i] / length)
                                                  : Number(std::sqrt(totals_[i]));
    }
    output.store(count_, peaks_);
  }

 private:
  static Number higher(Number a, Number b) { return ((a > b) | (a != a)) ? a : b; }

  const Reduction reduction_;
  Index count_;
  Total<Number> totals_[kStrip];
  Number peaks_[kStrip];
};

void run_step(const Reduce& step, const Frame& frame) {
  const Geometry& input = frame[step.input];
  const Index length = input.shape[1];
  with_number(is_float(input.type), [&](auto zero) {
    for_each_strip(frame, frame[step.output], length, [&](const Index* position, Index count) {
      const Strip first = strip_at(frame, step.input, position),
                  along{first.data, first.type, input.strides[1]};
      const bool is_one_column = input.shape[2] == 1;
      Pool<decltype(zero)> pool(step.reduction, is_one_column ? std::min(length, kStrip) : count);
      if (is_one_column) {
        for (Index i = 0; i < length; i += kStrip)
          pool.add(along.from(i), std::min(kStrip, length - i));
        pool.collapse();
      } else {
        for (Index i = 0; i < length; ++i)
          pool.add({along.from(i).data, first.type, first.stride}, count);
      }
      pool.store(strip_at(frame, step.output, position), length);
    });
  });
}

// Calls `body(row, values, length)` with a copy of each of this thread's rows of a matrix.
template <class Body>
void for_each_row(const Frame& frame, View matrix, Body body) {
  const Index length = frame[matrix].shape[1];
  const Range rows = share_of(frame, frame[matrix].shape[0], 4 * length);
  with_number(is_float(frame[matrix].type), [&](auto zero) {
    using Number = decltype(zero);
    Workspace workspace;
    Number* const values = workspace.take<Number>(round_up(length, kLanes));
    for (Index row = rows.begin; row < rows.end; ++row) {
      strip_of_row(frame, matrix, row).copy_to<Number>(Strip::of(values), length);
      body(row, values, length);
    }
  });
}

void softmax(float* values, Index length) {
  const Index padded = round_up(length, kLanes);
  std::fill(values + length, values + padded, -kInfinity);
  Floats peaks = splat(-kInfinity);
  for (Index i = 0; i < padded; i += kLanes) peaks = max(read<Floats>(values + i), peaks);
  const float peak = max_lanes(peaks);
  for (Index i = 0; i < padded; i += kLanes)
    write(values + i, exp(read<Floats>(values + i) - peak));
  const float inverse = 1 / sum_lanes(sum_of(values, length));
  for (Index i = 0; i < padded; i += kLanes) write(values + i, read<Floats>(values + i) * inverse);
}

void run_step(const Scan& step, const Frame& frame) {
  for_each_row(frame, step.input, [&](Index row, auto* values, Index length) {
    using Number = std::remove_pointer_t<decltype(values)>;
    if (step.scan == Scanning::cumsum) {
      Total<Number> total = 0;
      for (Index i = 0; i < length; ++i) values[i] = total += values[i];
    } else if constexpr (std::is_same_v<Number, float>) {
      softmax(values, length);
    }
    Strip::of(values).template copy_to<Number>(strip_of_row(frame, step.output, row), length);
  });
}

void run_step(const Sort& step, const Frame& frame) {
  const Index count = frame[step.output].shape[1];
  Workspace workspace;
  Index* const order = workspace.take<Index>(frame[step.input].shape[1]);
  for_each_row(frame, step.input, [&](Index row, auto* values, Index length) {
    // NaN is above everything.
    const auto is_below = [=](Index a, Index b) {
      return values[a] < values[b] || (values[a] == values[a] && values[b] != values[b]);
    };
    const auto precedes = [&](Index a, Index b) {
      const bool below = is_below(a, b);
      return below != is_below(b, a) ? below != step.descending : a < b;
    };
    std::iota(order, order + length, 0);
    count < length ? std::partial_sort(order, order + count, order + length, precedes)
                   : std::sort(order, order + length, precedes);
    Strip::of(order).copy_to<Index>(strip_of_row(frame, step.positions, row), count);
    const Strip output = strip_of_row(frame, step.output, row);
    for (Index i = 0; i < count; ++i) output.set(i, values[order[i]]);
  });
}

void run_step(const Histogram& step, const Frame& frame) {
  if (frame.team.index != 0) return;
  const Index bins = frame[step.output].shape[0];
  Workspace workspace;
  Index* const counts = workspace.take<Index>(bins);
  std::fill_n(counts, bins, 0);
  const Strip input = strip_of_row(frame, step.input);
  for (Index i = 0; i < frame[step.input].shape[0]; ++i) {
    const float x = input.at<float>(i), bin = (x - step.low) * bins / (step.high - step.low);
    if (x >= step.low && x <= step.high)
      ++counts[std::clamp<Index>(converted<Index>(bin), 0, bins - 1)];
  }
  Strip::of(counts).copy_to<Index>(strip_of_row(frame, step.output), bins);
}

}  // namespace
}  // namespace qcompile
