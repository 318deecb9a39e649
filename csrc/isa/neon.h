// Arm NEON with the dot product of bytes.
#pragma once

#include <arm_neon.h>

#define QCOMPILE_LANES 4
#include "simd/vectors.h"

namespace qcompile {
namespace {

constexpr int kRegisters = 32;

// 6 x 4 accumulators leave 8 of 32 registers for loads.
constexpr int kTileRows = 6;
constexpr int kTilePanels = 1;
constexpr bool kUnsignedLeft = false;

QCOMPILE_INLINE Ints dot_bytes(Ints sum, Ints left, Ints right) {
  return vdotq_s32(sum, int8x16_t(left), int8x16_t(right));
}

QCOMPILE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// NEON's own maximum and minimum do not return the second operand when the first is NaN.
QCOMPILE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
QCOMPILE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
QCOMPILE_INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }

QCOMPILE_INLINE Ints load_bytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<std::uint32_t>(from)))));
}
QCOMPILE_INLINE Shorts load_bytes_as_shorts(const void* from) {
  return Shorts(vmovl_s8(read<int8x8_t>(from)));
}
QCOMPILE_INLINE Words load_shorts(const void* from) { return vmovl_u16(read<uint16x4_t>(from)); }
QCOMPILE_INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  write(to, int32x2_t(vmovn_s16(vcombine_s16(shorts, shorts)))[0]);
}
QCOMPILE_INLINE void store_shorts(void* to, Words x) { write(to, vmovn_u32(x)); }

#define QCOMPILE_HAS_FLOAT16
QCOMPILE_INLINE Floats load_float16(const void* from) {
  return vcvt_f32_f16(read<float16x4_t>(from));
}
QCOMPILE_INLINE void store_float16(void* to, Floats x) { write(to, vcvt_f16_f32(x)); }

}  // namespace
}  // namespace qcompile
