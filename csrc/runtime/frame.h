// Where a program's values lie while a team works on some of the call's sequences.
#pragma once

#include "runtime/team.h"
#include "runtime/workspace.h"
#include "simd/elements.h"

namespace qcompile {
namespace {

// The rows of a [sequence, head, token, :] tensor. Strides are in bytes.
struct HeadRows {
  char* data;
  Type type;
  Index sequence_stride;
  Index head_stride;
  Index token_stride;

  QCOMPILE_INLINE Row row(Index sequence, Index head, Index token, Index size) const {
    return {data + sequence * sequence_stride + head * head_stride + token * token_stride, type,
            size};
  }
};

// Sequences and tokens count from the frame's first one.
class Frame {
 public:
  Frame(const Call& call, Range sequences, float* scratch, Team team)
      : team(team),
        sequences(sequences.size()),
        length(call.length),
        call_(call),
        first_sequence_(sequences.begin),
        scratch_(scratch) {}

  const Team team;
  const Index sequences;
  const Index length;

  Index tokens() const { return sequences * length; }
  Index first_sequence() const { return first_sequence_; }
  Index number(Index place) const { return call_.numbers[place]; }

  template <class Value = char>
  Value* address(Index place) const {
    return reinterpret_cast<Value*>(call_.addresses[place]);
  }

  Row parameter(const Rows& rows) const { return {address(rows.place), rows.type, rows.width}; }

  Row row(const Rows& rows, Index token) const {
    if (rows.scratch)
      return Row::of(scratch_ + rows.place * tokens() + token * rows.width, rows.width);
    return parameter(rows).slice((first_sequence_ * length + token) * rows.width, rows.width);
  }

  HeadRows heads(const Strided& tensor) const {
    const Index size = size_of(tensor.type);
    const Index* strides = &call_.numbers[tensor.strides];
    return {address(tensor.place) + first_sequence_ * strides[0] * size, tensor.type,
            strides[0] * size, strides[1] * size, strides[2] * size};
  }

  HeadRows heads(const Columns& columns) const {
    const Rows& rows = columns.rows;
    const Index size = size_of(rows.type);
    return {row(rows, 0).data + columns.offset * size, rows.type, length * rows.width * size,
            columns.head_stride * size, rows.width * size};
  }

 private:
  const Call& call_;
  Index first_sequence_;
  float* scratch_;
};

}  // namespace
}  // namespace qcompile
