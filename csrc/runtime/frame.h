// Where a program's values lie while a team works on some of the call's sequences.
#pragma once

#include "runtime/team.h"
#include "runtime/watchdog.h"
#include "runtime/workspace.h"
#include "simd/elements.h"

namespace qcompile {
namespace {

constexpr int kMostDimensions = 6;

// A layout with a call's sizes. The offset and the strides are in bytes.
struct Geometry {
  Type type;
  int rank;
  Index offset;
  Index shape[kMostDimensions];
  Index strides[kMostDimensions];
};

// The rows of a [sequence, head, token, :] tensor.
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

struct Frame {
  Team team;
  Watchdog& watchdog;
  const Index* polynomials;
  const Geometry* geometries;
  const std::uintptr_t* addresses;
  bool is_packed = false;  // As in `Call`.

  Index number(Size size) const { return size.constant + polynomials[size.polynomial]; }
  const Geometry& operator[](View view) const { return geometries[view.layout]; }

  template <class Value = char>
  Value* address(View view) const {
    return reinterpret_cast<Value*>(addresses[view.value] + (*this)[view].offset);
  }

  Row vector(View view) const {
    return {address(view), (*this)[view].type, (*this)[view].shape[0]};
  }

  Row row(View matrix, Index index) const {
    const Geometry& geometry = (*this)[matrix];
    return {address(matrix) + index * geometry.strides[0], geometry.type, geometry.shape[1]};
  }

  HeadRows heads(View view) const {
    const Geometry& geometry = (*this)[view];
    return {address(view), geometry.type, geometry.strides[0], geometry.strides[1],
            geometry.strides[2]};
  }

  // A long step asks this between its pieces, and skips them once it is true.
  bool is_interrupted() const { return watchdog.poll(); }
};

}  // namespace
}  // namespace qcompile
