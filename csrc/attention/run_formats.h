// How a few queries multiply keys and values that are read where they lie, in their own type.
//
// A format reads a slab of channels as vectors of 4-byte words, and has a `dot` for them. A key's
// word holds `kPerWord` channels, and a value's word that many tokens.
#pragma once

#include "simd/quantize.h"
#include "simd/tile.h"

namespace qcompile {
namespace {

constexpr int kSlab = 2 * kLanes;

// Queries and sums are padded to 16 channels, which a head must not fall short of.
constexpr bool is_whole_slabs(Index size) { return size % std::max(kSlab, 16) == 0; }

using Slab = std::array<Ints, 2>;

// In float32: a query in bfloat16 would blur the scores of large keys.
template <class Stored>
struct FloatRuns : Float32Dot {
  static constexpr int kSize = Stored::kSize;
#ifdef QCOMPILE_HAS_FLOAT16
  // FP8 is read through float16, where e4m3's exponent is 8 too low.
  static constexpr float kUnit = std::is_same_v<Stored, Fp8E4M3> ? 256 : 1;
#else
  static constexpr float kUnit = 1;
#endif

  static QCOMPILE_INLINE Slab read_key(const char* from) {
#ifdef QCOMPILE_HAS_FLOAT16
    if constexpr (std::is_same_v<Stored, Fp8E5M2>) return widen(load_bytes_as_shorts(from) << 8);
    if constexpr (std::is_same_v<Stored, Fp8E4M3>) {
      // The exponent's top bit is a copy of the sign. Adding 1 to a NaN's code carries into it.
      const Shorts halves = load_bytes_as_shorts(from) << 7;
      return widen(halves ^ ((halves + 0x80) & 0x4000));
    }
#endif
    return {Ints(Stored::load(from)), Ints(Stored::load(from + kLanes * kSize))};
  }

  static QCOMPILE_INLINE Slab read_values(const char* from, Index) { return read_key(from); }

  static QCOMPILE_INLINE Slab widen(Shorts halves) {
    const auto parts = bit_cast<std::array<std::array<char, 2 * kLanes>, 2>>(halves);
    return {Ints(Float16::load(&parts[0])), Ints(Float16::load(&parts[1]))};
  }

  // Makes a row of floats a left operand, in place, and returns the factor that it has lost.
  static QCOMPILE_INLINE float round(float*, Range) { return 1; }

  // Makes a row's gathered sums floats.
  static QCOMPILE_INLINE void finish(float*, Index, float) {}
};

#ifdef QCOMPILE_HAS_SHORT_DOT
// int8 times int16, at half the multiplications, which lets these pages stream as fast as memory.
// A query or a weight is 256 times finer than what it meets.
struct ShortRuns {
  using Sums = Ints;
  static constexpr int kSize = 1, kPerWord = 2;
  static constexpr float kUnit = 1;

  // So many products of the largest codes fit in int32.
  static constexpr Index kLongestSum = 512;

  static QCOMPILE_INLINE Ints dot(Ints sum, Ints left, Ints right) {
    return dot_shorts(sum, left, right);
  }

  static QCOMPILE_INLINE Slab read_key(const char* from) {
    return {Ints(load_bytes_as_shorts(from))};
  }

  // Of each 8 channels, the first vector gets four and the second the others.
  static QCOMPILE_INLINE Slab read_values(const char* from, Index stride) {
    const Shorts first = load_bytes_as_shorts(from), second = load_bytes_as_shorts(from + stride);
    return {interleave<0>(first, second, EachShort{}), interleave<4>(first, second, EachShort{})};
  }

  static QCOMPILE_INLINE float round(float* row, Range range) {
    Ints peak = {};
    for (Index i = range.begin; i < range.end; i += kLanes)
      peak = max(peak, magnitude_bits(read<Floats>(row + i)));
    const float step = step_for(bit_cast<float>(max_lanes(peak)), INT16_MAX), inverse = 1.f / step;
    for (Index i = range.begin; i < range.end; i += kLanes) {
      const Ints codes = round_to_ints(read<Floats>(row + i) * inverse);
      store_shorts(reinterpret_cast<char*>(row) + 2 * i, Words(codes & 0xffff));
    }
    return step;
  }

  static QCOMPILE_INLINE void finish(float* sums, Index size, float step) {
    for (Index i = 0; i < size; i += kSlab) {
      const Slab slab = read<Slab>(sums + i);
      write(sums + i, to_floats(reorder<0>(slab, EachLane{})) * step);
      write(sums + i + kLanes, to_floats(reorder<kLanes>(slab, EachLane{})) * step);
    }
  }

 private:
  using EachShort = std::make_integer_sequence<int, kSlab>;

  template <int kFirst, int... kLane>
  static QCOMPILE_INLINE Ints interleave(Shorts a, Shorts b, std::integer_sequence<int, kLane...>) {
    return Ints(shuffle<(kLane % 2 * kSlab + kLane / 8 * 8 + kFirst + kLane % 8 / 2)...>(a, b));
  }

  template <int kFirst, int... kLane>
  static QCOMPILE_INLINE Ints reorder(Slab slab, std::integer_sequence<int, kLane...>) {
    return shuffle<(kLane / 4 % 2 * kLanes + (kFirst + kLane) / 8 * 4 + kLane % 4)...>(slab[0],
                                                                                       slab[1]);
  }
};
#endif

// Gives `body` the format for heads of `size` channels. `may_round` allows 16-bit integers.
template <class Body>
auto with_run_format(Type type, [[maybe_unused]] Index size, [[maybe_unused]] bool may_round,
                     Body body) {
#ifdef QCOMPILE_HAS_SHORT_DOT
  if (type == Type::int8 && may_round && size <= ShortRuns::kLongestSum) return body(ShortRuns{});
#endif
  return with_element(type, [&](auto element) { return body(FloatRuns<decltype(element)>{}); });
}

}  // namespace
}  // namespace qcompile
