// Element types: how each is read into a vector of floats and written back.
#pragma once

#include "simd/simd.h"

namespace qcompile {
namespace {

constexpr int kCacheLine = 64;

// A binary floating-point format narrower than float32, in the low bits of each lane.
template <int kExponent, int kMantissa>
struct Minifloat {
  static constexpr int kShift = 23 - kMantissa;
  static constexpr int kSign = 1 << (kExponent + kMantissa);
  static constexpr int kRebias = (128 - (1 << (kExponent - 1))) << 23;
  static constexpr int kSmallestNormal = kRebias + (1 << 23);

  // Codes from `kFirstSpecial` on are infinity or NaN.
  template <int kFirstSpecial>
  static QCOMPILE_INLINE Floats decode(Ints code) {
    const Ints magnitude = code & (kSign - 1);
    const Ints normal = (magnitude << kShift) + kRebias;
    const Ints subnormal = Ints(Floats(normal + (1 << 23)) - Floats(splat(kSmallestNormal)));
    Ints bits = magnitude < (1 << kMantissa) ? subnormal : normal;
    bits = magnitude >= kFirstSpecial ? bits | 0x7f800000 : bits;
    return Floats(Words(bits) | Words(code & kSign) << (31 - kExponent - kMantissa));
  }

  // Rounds to even. Whatever is too large becomes the code `kOverflow`.
  template <int kOverflow>
  static QCOMPILE_INLINE Ints encode(Floats x) {
    const Ints bits = magnitude_bits(x);
    const Ints normal = (bits - kRebias + (1 << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
    // The last place of this number is the format's smallest step.
    const Ints rounder = splat(kSmallestNormal + (kShift << 23));
    const Ints subnormal = Ints(Floats(bits) + Floats(rounder)) - rounder;
    Ints code = bits < kSmallestNormal ? subnormal : normal;
    code = code > kOverflow ? splat(kOverflow) : code;
    code = bits > 0x7f800000 ? splat(kSign - 1) : code;
    return code | (Ints(x) >> 31 & kSign);
  }
};

struct Float32 {
  static constexpr int kSize = 4;
  static QCOMPILE_INLINE Floats load(const void* from) { return read<Floats>(from); }
  static QCOMPILE_INLINE void store(void* to, Floats x) { write(to, x); }
};

struct BFloat16 {
  static constexpr int kSize = 2;
  static QCOMPILE_INLINE Floats load(const void* from) { return Floats(load_shorts(from) << 16); }
  static QCOMPILE_INLINE void store(void* to, Floats x) {
#ifdef QCOMPILE_HAS_BFLOAT16
    store_bfloat16(to, x);
#else
    const Words rounded = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
    store_shorts(to, x == x ? rounded : Words(splat(0x7fc0)));
#endif
  }
};

struct Float16 {
  static constexpr int kSize = 2;
#ifdef QCOMPILE_HAS_FLOAT16
  static QCOMPILE_INLINE Floats load(const void* from) { return load_float16(from); }
  static QCOMPILE_INLINE void store(void* to, Floats x) { store_float16(to, x); }
#else
  static QCOMPILE_INLINE Floats load(const void* from) {
    return Minifloat<5, 10>::decode<0x7c00>(Ints(load_shorts(from)));
  }
  static QCOMPILE_INLINE void store(void* to, Floats x) {
    store_shorts(to, Words(Minifloat<5, 10>::encode<0x7c00>(x)));
  }
#endif
};

struct Int8 {
  static constexpr int kSize = 1;
  static constexpr float kLargest = 127;
  static QCOMPILE_INLINE Floats load(const void* from) { return to_floats(load_bytes(from)); }
  static QCOMPILE_INLINE void store(void* to, Floats x) { store_bytes(to, round_to_ints(x)); }
};

template <class Bits, int kFirstSpecial, int kLargestValue>
struct Float8 {
  static constexpr int kSize = 1;
  static constexpr float kLargest = kLargestValue;
  static QCOMPILE_INLINE Floats load(const void* from) {
    return Bits::template decode<kFirstSpecial>(load_bytes(from));
  }
  static QCOMPILE_INLINE void store(void* to, Floats x) { store_bytes(to, encode(x)); }
  static QCOMPILE_INLINE Floats nearest(Floats x) {
    return Bits::template decode<kFirstSpecial>(encode(x));
  }
  static QCOMPILE_INLINE Ints encode(Floats x) {
    return Bits::template encode<kFirstSpecial - 1>(x);
  }
};
using Fp8E4M3 = Float8<Minifloat<4, 3>, 0x7f, 448>;
using Fp8E5M2 = Float8<Minifloat<5, 2>, 0x7c, 57344>;

// Reads `count` elements and fills the other lanes with zero.
template <class Element>
QCOMPILE_INLINE Floats load(const char* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return Element::load(from);
#ifdef QCOMPILE_HAS_MASKED_BYTES
  const Ints padded = read_first_bytes(from, std::max<Index>(count, 0) * Element::kSize);
#else
  Ints padded = {};
  if (count > 0) std::memcpy(&padded, from, count * Element::kSize);
#endif
  return Element::load(&padded);
}

template <class Element>
QCOMPILE_INLINE void store(char* to, Index count, Floats x) {
  if (__builtin_expect(count >= kLanes, 1)) return Element::store(to, x);
  char padded[kLanes * Element::kSize];
  Element::store(padded, x);
  if (count > 0) std::memcpy(to, padded, count * Element::kSize);
}

template <class Body>
QCOMPILE_INLINE auto with_float_element(Type type, Body body) {
  if (__builtin_expect(type == Type::float32, 1)) return body(Float32{});
  return type == Type::bfloat16 ? body(BFloat16{}) : body(Float16{});
}

template <class Body>
QCOMPILE_INLINE auto with_element(Type type, Body body) {
  if (type == Type::int8) return body(Int8{});
  if (type == Type::float8_e4m3fn) return body(Fp8E4M3{});
  if (type == Type::float8_e5m2) return body(Fp8E5M2{});
  return with_float_element(type, body);
}

constexpr bool is_float(Type type) {
  return type == Type::float32 || type == Type::bfloat16 || type == Type::float16;
}

constexpr Index size_of(Type type) {
  if (type == Type::int64) return 8;
  return type == Type::float32 || type == Type::int32      ? 4
         : type == Type::bfloat16 || type == Type::float16 ? 2
                                                           : 1;
}

// `size` floating-point elements in a row. Reading past the end gives zero; writing is ignored.
struct Row {
  char* data;
  Type type;
  Index size;

  static Row of(float* data, Index size) {
    return {reinterpret_cast<char*>(data), Type::float32, size};
  }

  Row slice(Index first, Index count) const { return {data + first * size_of(type), type, count}; }

  QCOMPILE_INLINE Floats at(Index first) const {
    if (__builtin_expect(type == Type::float32, 1))
      return load<Float32>(data + 4 * first, size - first);
    if (type == Type::bfloat16) return load<BFloat16>(data + 2 * first, size - first);
    return load<Float16>(data + 2 * first, size - first);
  }

  QCOMPILE_INLINE void set(Index first, Floats x) const {
    if (__builtin_expect(type == Type::float32, 1))
      return store<Float32>(data + 4 * first, size - first, x);
    if (type == Type::bfloat16) return store<BFloat16>(data + 2 * first, size - first, x);
    store<Float16>(data + 2 * first, size - first, x);
  }

  // Whether the first `count` elements can be read and written as whole vectors of floats.
  bool is_plain(Index count) const { return type == Type::float32 && size >= count; }

  QCOMPILE_INLINE void copy_to(float* to, Index padded) const {
    const Row self = *this;
    if (is_plain(padded)) {
      for (Index i = 0; i < padded; i += kLanes) write(to + i, read<Floats>(self.data + 4 * i));
    } else {
      for (Index i = 0; i < padded; i += kLanes) write(to + i, self.at(i));
    }
  }

  // Takes the function that gives the vector at each place.
  template <class Vector>
  QCOMPILE_INLINE void fill(Vector vector) const {
    const Row self = *this;
    if (is_plain(round_up(size, kLanes))) {
      for (Index i = 0; i < self.size; i += kLanes) write(self.data + 4 * i, vector(i));
    } else {
      for (Index i = 0; i < self.size; i += kLanes) self.set(i, vector(i));
    }
  }

  QCOMPILE_INLINE void copy_from(const float* from) const {
    fill([from](Index i) { return read<Floats>(from + i); });
  }

  QCOMPILE_INLINE void prefetch() const {
#pragma GCC unroll 4
    for (Index i = 0; i < size * size_of(type); i += kCacheLine) __builtin_prefetch(data + i, 0, 2);
  }
};

}  // namespace
}  // namespace qcompile
