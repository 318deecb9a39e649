// Arm NEON with the matrix product of bytes.
#pragma once

#include "neon.h"

namespace qcompile {
namespace {

#define QCOMPILE_HAS_BYTE_MATRICES

// The sums of two rows by four columns, as two 2 x 2 matrices.
struct RowPair {
  Ints low;
  Ints high;

  // `left` is two words of each row. `first` and `second` are the matching lines of the columns.
  QCOMPILE_INLINE void add(Ints left, Ints first, Ints second) {
    low = vmmlaq_s32(low, int8x16_t(left), int8x16_t(vzip1q_s32(first, second)));
    high = vmmlaq_s32(high, int8x16_t(left), int8x16_t(vzip2q_s32(first, second)));
  }

  QCOMPILE_INLINE Ints row(int index) const {
    const int64x2_t a = int64x2_t(low), b = int64x2_t(high);
    return Ints(index == 0 ? vzip1q_s64(a, b) : vzip2q_s64(a, b));
  }

  static QCOMPILE_INLINE Ints read_left(const void* upper, const void* lower) {
    return vcombine_s32(read<int32x2_t>(upper), read<int32x2_t>(lower));
  }
};

}  // namespace
}  // namespace qcompile
