// Tensors of any type and strides, read and written a strip of their last dimension at a time.
//
// The steps that use this compute in float or in Index, whichever `Number` is.
#pragma once

#include "runtime/frame.h"

namespace qcompile {
namespace {

// Three operands and a result of this many elements stay in the L1 cache.
constexpr Index kStrip = 512;

// As x86 converts, and so torch: what does not fit becomes the lowest integer.
template <class To, class From>
QCOMPILE_INLINE To converted(From x) {
  if constexpr (std::is_same_v<To, bool> || !std::is_integral_v<To> || std::is_integral_v<From>) {
    return To(x);
  } else {
    return To(x >= -0x1p63f && x < 0x1p63f ? Index(x) : std::numeric_limits<Index>::min());
  }
}

struct Strip {
  char* data;
  Type type;
  Index stride;

  Strip from(Index first) const { return {data + first * stride, type, stride}; }

  template <class Number>
  bool holds() const {
    return type == (std::is_integral_v<Number> ? Type::int64 : Type::float32) &&
           stride == sizeof(Number);
  }

  // Gives up to kStrip elements: where they lie if they need no conversion, and else in `buffer`.
  template <class Number>
  const Number* load(Index count, Number* buffer) const {
    if (holds<Number>()) return reinterpret_cast<const Number*>(data);
    if (stride == 0 && count > 1) {
      std::fill_n(buffer, count, *load(1, buffer));
    } else if (size_of(type) == 2) {
      std::uint16_t bits[kStrip];
      float values[kStrip];
      load_as<std::uint16_t>(count, bits);
      Row{reinterpret_cast<char*>(bits), type, count}.copy_to(values, round_up(count, kLanes));
      std::transform(values, values + count, buffer, converted<Number, float>);
    } else {
      with_scalar([&](auto scalar) { load_as<decltype(scalar)>(count, buffer); });
    }
    return buffer;
  }

  template <class Number>
  void store(Index count, const Number* values) const {
    if (size_of(type) == 2) {
      std::uint16_t bits[kStrip];
      float floats[kStrip];
      std::fill_n(floats + (count - 1) / kLanes * kLanes, kLanes, 0.f);
      std::transform(values, values + count, floats, converted<float, Number>);
      Row{reinterpret_cast<char*>(bits), type, count}.copy_from(floats);
      store_as<std::uint16_t>(count, bits);
    } else if (type == Type::boolean) {
      store_as<bool>(count, values);
    } else {
      with_scalar([&](auto scalar) { store_as<decltype(scalar)>(count, values); });
    }
  }

  template <class Number>
  Number at(Index index) const {
    Number value;
    return *from(index).load(1, &value);
  }

  template <class Number>
  void set(Index index, Number value) const {
    from(index).store(1, &value);
  }

  // Any count of elements.
  template <class Number>
  void copy_to(Strip target, Index count) const {
    Number buffer[kStrip];
    for (Index first = 0; first < count; first += kStrip) {
      const Index size = std::min(kStrip, count - first);
      target.from(first).store(size, from(first).load(size, buffer));
    }
  }

  template <class Number>
  static Strip of(Number* values) {
    return {reinterpret_cast<char*>(values),
            std::is_integral_v<Number> ? Type::int64 : Type::float32, sizeof(Number)};
  }

 private:
  template <class Body>
  QCOMPILE_INLINE void with_scalar(Body body) const {
    if (type == Type::float32) return body(float{});
    if (type == Type::int64) return body(Index{});
    type == Type::int32 ? body(std::int32_t{}) : body(std::uint8_t{});
  }

  // The compiler makes vector loops of the contiguous case.
  template <class Scalar, class Number>
  QCOMPILE_INLINE void load_as(Index count, Number* __restrict to) const {
    const auto loop = [&, from = data](auto step) {
      for (Index i = 0; i < count; ++i) to[i] = converted<Number>(read<Scalar>(from + i * step));
    };
    stride == sizeof(Scalar) ? loop(std::integral_constant<Index, sizeof(Scalar)>{}) : loop(stride);
  }

  template <class Scalar, class Number>
  QCOMPILE_INLINE void store_as(Index count, const Number* __restrict from) const {
    const auto loop = [&, to = data](auto step) {
      for (Index i = 0; i < count; ++i) write(to + i * step, converted<Scalar>(from[i]));
    };
    stride == sizeof(Scalar) ? loop(std::integral_constant<Index, sizeof(Scalar)>{}) : loop(stride);
  }
};

// Calls `body` with a zero of the type in which to compute.
template <class Body>
QCOMPILE_INLINE void with_number(bool in_float, Body body) {
  in_float ? body(float{}) : body(Index{});
}

// The strip of a view along its last dimension, from `position` on.
QCOMPILE_INLINE Strip strip_at(const Frame& frame, View view, const Index* position) {
  const Geometry& geometry = frame[view];
  char* data = frame.address(view);
  for (int dim = 0; dim < geometry.rank; ++dim) data += position[dim] * geometry.strides[dim];
  return {data, geometry.type, geometry.strides[geometry.rank - 1]};
}

QCOMPILE_INLINE Strip strip_of_row(const Frame& frame, View view, Index row = 0) {
  const Index position[kMostDimensions] = {row};
  return strip_at(frame, view, position);
}

// This thread's part of `count` tasks of `size` elements. Moving little work costs more than it
// saves.
QCOMPILE_INLINE Range share_of(const Frame& frame, Index count, Index size) {
  return count * size >= 2048 ? frame.team.share(count)
                              : Range{0, frame.team.index == 0 ? count : 0};
}

// Calls `body(position, count)` for this thread's strips of a shape. Each element takes as long as
// `cost` plain ones.
template <class Body>
QCOMPILE_INLINE void for_each_strip(const Frame& frame, const Geometry& shape, Index cost,
                                    Body body) {
  const int last = shape.rank - 1;
  const Index width = shape.shape[last], strips = ceil_div(width, kStrip);
  Index count = strips;
  for (int dim = 0; dim < last; ++dim) count *= shape.shape[dim];
  const Range tasks = share_of(frame, count, std::min(width, kStrip) * cost);
  Index position[kMostDimensions], rest = tasks.begin / strips;
  position[last] = tasks.begin % strips * kStrip;
  for (int dim = last - 1; dim >= 0; rest /= shape.shape[dim--])
    position[dim] = rest % shape.shape[dim];
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    body(position, std::min(kStrip, width - position[last]));
    position[last] += kStrip;
    for (int dim = last; dim > 0 && position[dim] >= shape.shape[dim]; ++position[--dim])
      position[dim] = 0;
  }
}

}  // namespace
}  // namespace qcompile
