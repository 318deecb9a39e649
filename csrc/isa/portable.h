// Any 64-bit little-endian CPU, through the compiler's 128-bit vectors.
#pragma once

#define QCOMPILE_LANES 4
#include "simd/vectors.h"

namespace qcompile {
namespace {

constexpr int kRegisters = 16;

constexpr int kTileRows = 2;
constexpr int kTilePanels = 1;
constexpr bool kUnsignedLeft = false;

using SignedShorts = std::int16_t __attribute__((vector_size(16)));
using FourBytes = std::int8_t __attribute__((vector_size(4)));
using FourShorts = std::uint16_t __attribute__((vector_size(8)));

// Operands stay within 127, so two products fit in 16 bits.
QCOMPILE_INLINE Ints dot_bytes(Ints sum, Ints left, Ints right) {
  const SignedShorts a = SignedShorts(left), b = SignedShorts(right);
  const Ints pairs = Ints((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8));
  return sum + (pairs >> 16) + (pairs << 16 >> 16);
}

QCOMPILE_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
QCOMPILE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
QCOMPILE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// Adding 1.5 * 2^23 pushes the fraction out of the mantissa, rounding to even.
QCOMPILE_INLINE Ints round_to_ints(Floats x) { return Ints(Words(x + 0x1.8p23f) - 0x4b400000); }

QCOMPILE_INLINE Ints load_bytes(const void* from) {
  return __builtin_convertvector(read<FourBytes>(from), Ints);
}
QCOMPILE_INLINE Words load_shorts(const void* from) {
  return __builtin_convertvector(read<FourShorts>(from), Words);
}
QCOMPILE_INLINE void store_bytes(void* to, Ints x) {
  write(to, __builtin_convertvector(x, FourBytes));
}
QCOMPILE_INLINE void store_shorts(void* to, Words x) {
  write(to, __builtin_convertvector(x, FourShorts));
}

}  // namespace
}  // namespace qcompile
