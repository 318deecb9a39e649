// AVX2 with the 256-bit VNNI of CPUs that lack AVX-512.
#pragma once

#include "avx.h"

namespace qcompile {
namespace {

// 6 x 2 accumulators leave 4 of 16 registers for loads.
constexpr int kTileRows = 6;
constexpr int kTilePanels = 1;

// VNNI multiplies unsigned by signed, so the left operand is stored plus 128.
constexpr bool kUnsignedLeft = true;

QCOMPILE_INLINE Ints dot_bytes(Ints sum, Ints left, Ints right) {
  // GCC copies the accumulator around the intrinsic. Without {vex} this would be AVX-512's opcode.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
  return sum;
}

QCOMPILE_INLINE Ints dot_shorts(Ints sum, Ints left, Ints right) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
  return sum;
}

}  // namespace
}  // namespace qcompile
