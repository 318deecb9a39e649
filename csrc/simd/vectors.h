// Vector types of QCOMPILE_LANES lanes. Each header in isa/ sets that and includes this.
#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/schedule.h"

#define QCOMPILE_INLINE inline __attribute__((always_inline))

// Inlines all that a function calls. A sanitizer would check each copy, which is slow to compile.
#ifdef QCOMPILE_SANITIZE
#define QCOMPILE_FLATTEN
#else
#define QCOMPILE_FLATTEN __attribute__((flatten))
#endif

namespace qcompile {
namespace {

constexpr int kLanes = QCOMPILE_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
// A store through this, unlike `write`, is known to change no pointer or integer. Clang would
// ignore the alignment in an alias declaration.
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
QCOMPILE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Value>
QCOMPILE_INLINE Value read(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
QCOMPILE_INLINE void write(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps the sign of -0.0, so the compiler reduces it to a plain broadcast.
QCOMPILE_INLINE Floats splat(float value) { return value - Floats{}; }
QCOMPILE_INLINE Ints splat(std::int32_t value) { return value - Ints{}; }
QCOMPILE_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }

}  // namespace
}  // namespace qcompile
