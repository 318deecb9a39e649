// Steps that move elements to or from places that a tensor names.
#pragma once

#include <stdexcept>
#include <string>

#include "rows/strips.h"

namespace qcompile {
namespace {

QCOMPILE_INLINE Index checked_index(Index index, Index size, bool wraps) {
  if (index >= size || index < (wraps ? -size : 0)) {
    throw std::out_of_range("index out of range in self: " + std::to_string(index) +
                            " is out of bounds for a size of " + std::to_string(size));
  }
  return index < 0 ? index + size : index;
}

template <class Body>
QCOMPILE_INLINE void with_bits(Index size, Body body) {
  if (size >= 4) return size == 4 ? body(std::uint32_t{}) : body(std::uint64_t{});
  size == 2 ? body(std::uint16_t{}) : body(std::uint8_t{});
}

void copy_strip(Strip source, Strip target, Index count) {
  with_number(is_float(source.type),
              [&](auto zero) { source.copy_to<decltype(zero)>(target, count); });
}

void run_step(const Gather& step, const Frame& frame) {
  const Geometry &table = frame[step.table], &output = frame[step.output];
  const int indexed = step.indices.size(), kept = table.rank - indexed;
  for_each_strip(frame, output, 1, [&](const Index* position, Index count) {
    // A strip is part of one row of the table, or else has an index for each element.
    const Index lookups = kept > 0 ? 1 : count;
    Index offsets[kStrip], buffer[kStrip];
    std::fill_n(offsets, lookups, 0);
    for (int dim = 0; dim < indexed; ++dim) {
      const Index* indices = strip_at(frame, step.indices[dim], position).load(lookups, buffer);
      for (Index i = 0; i < lookups; ++i)
        offsets[i] += checked_index(indices[i], table.shape[dim], step.wraps) * table.strides[dim];
    }
    Strip source{frame.address(step.table), table.type, table.strides[table.rank - 1]};
    if (kept > 0) {
      source.data += offsets[0];
      for (int dim = 0; dim < kept; ++dim)
        source.data += position[output.rank - kept + dim] * table.strides[indexed + dim];
    } else {
      const Strip picked{reinterpret_cast<char*>(buffer), table.type, size_of(table.type)};
      with_bits(picked.stride, [&](auto bits) {
        for (Index i = 0; i < count; ++i)
          write(picked.from(i).data, read<decltype(bits)>(source.data + offsets[i]));
      });
      source = picked;
    }
    copy_strip(source, strip_at(frame, step.output, position), count);
  });
}

void run_step(const Scatter& step, const Frame& frame) {
  const Index *shape = frame[step.input].shape, targets = frame[step.output].shape[0];
  const Strip index = strip_of_row(frame, step.index);
  // Each thread writes its own rows, so that an index which repeats is no race.
  const Range own = share_of(frame, targets, shape[1]);
  for (Index row = 0; own.size() > 0 && row < shape[0]; ++row) {
    const Index target = checked_index(index.at<Index>(row), targets, false);
    if (target >= own.begin && target < own.end)
      copy_strip(strip_of_row(frame, step.input, row), strip_of_row(frame, step.output, target),
                 shape[1]);
  }
}

}  // namespace
}  // namespace qcompile
