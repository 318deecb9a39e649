// AVX-512 with AMX, which multiplies matrices of 16 rows by 64 bytes in eight registers.
//
// GCC's intrinsics do not say which memory they touch, so these are the instructions themselves.
#pragma once

#include "avx512.h"

namespace qcompile {
namespace {

#define QCOMPILE_HAS_MATRIX_UNIT

QCOMPILE_INLINE void configure_matrices(const void* shapes) {
  asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory");
}

QCOMPILE_INLINE void release_matrices() { asm volatile("tilerelease"); }

template <int kMatrix>
QCOMPILE_INLINE void zero_matrix() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kMatrix));
}

template <int kMatrix>
QCOMPILE_INLINE void load_matrix(const void* from, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kMatrix) : "memory");
}

template <int kMatrix>
QCOMPILE_INLINE void store_matrix(void* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kMatrix) : "memory");
}

// Unsigned left by signed right, like VNNI, so both take the same codes and give the same sums.
template <int kSums, int kLeft, int kRight>
QCOMPILE_INLINE void dot_matrices() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace
}  // namespace qcompile
