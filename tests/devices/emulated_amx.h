// csrc/isa/amx.h for a CPU that has only AVX2: csrc/isa/avx512.h over plain twins of its
// instructions, and a twin of the matrix unit. Each follows the pseudocode in Intel's manual.
//
// At exit it prints how many matrix products ran. With BROKEN_MATRICES set, they are wrong.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <string_view>

#define QCOMPILE_LANES 16
#include "simd/vectors.h"

// Not inlined, which keeps this quick to compile.
#define TWIN __attribute__((noinline)) inline

namespace qcompile {
namespace {
namespace twin {

template <class Lane, class Vector>
auto lanes(Vector x) {
  return bit_cast<std::array<Lane, sizeof x / sizeof(Lane)>>(x);
}

template <class Result, class Lane, class Each>
Result each(Each lane) {
  std::array<Lane, sizeof(Result) / sizeof(Lane)> result;
  for (std::size_t i = 0; i < result.size(); ++i) result[i] = lane(i);
  return bit_cast<Result>(result);
}

template <class Result, class To, class From, class Vector>
TWIN Result convert(Vector x) {
  return each<Result, To>([from = lanes<From>(x)](int i) { return from[i]; });
}

template <class Left, class Right>
TWIN Ints dot_integers(Ints sum, Ints left, Ints right) {
  return each<Ints, std::uint32_t>([&, a = lanes<Left>(left), b = lanes<Right>(right)](int i) {
    constexpr int kCount = 4 / sizeof(Left);
    std::uint32_t total = sum[i];
    for (int k = kCount * i; k < kCount * (i + 1); ++k) total += a[k] * b[k];
    return total;
  });
}

TWIN Floats fmadd(Floats a, Floats b, Floats c) {
  return each<Floats, float>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

// What an `asm` statement of avx512.h does.
TWIN Ints execute(std::string_view text, Ints sum, Ints left, Ints right) {
  if (text.find("vpdpbusd") == 1) return dot_integers<std::uint8_t, std::int8_t>(sum, left, right);
  if (text.find("vpdpwssd") == 1) return dot_integers<std::int16_t, std::int16_t>(sum, left, right);
  if (text.find("vdpbf16ps") != 1) std::abort();
  const Floats odd = fmadd(Floats(left & -65536), Floats(right & -65536), Floats(sum));
  return Ints(fmadd(Floats(Words(left) << 16), Floats(Words(right) << 16), odd));
}

TWIN Floats max(Floats a, Floats b) { return a > b ? a : b; }
TWIN Floats min(Floats a, Floats b) { return a < b ? a : b; }

TWIN Ints round(Floats x) {
  return each<Ints, int>([&](int i) { return _mm_cvtss_si32(_mm_set_ss(x[i])); });
}
TWIN Floats from_float16(__m256i x) {
  return each<Floats, float>([&](int i) { return _cvtsh_ss(lanes<std::uint16_t>(x)[i]); });
}
TWIN __m256i to_float16(Floats x, int) {
  return each<__m256i, std::uint16_t>([&](int i) { return _cvtss_sh(x[i], 0); });
}

// Rounds to even, and takes subnormal numbers for zero.
inline std::uint16_t bfloat16(float x) {
  const auto bits = bit_cast<std::uint32_t>(x);
  if (std::isnan(x)) return bits >> 16 | 0x40;
  return (bits & 0x7f800000 ? bits + 0x7fff + (bits >> 16 & 1) : bits & 0x80000000) >> 16;
}
TWIN __m256i to_bfloat16(Floats x) {
  return each<__m256i, std::uint16_t>([&](int i) { return bfloat16(x[i]); });
}
TWIN __m512i to_bfloat16(Floats high, Floats low) {
  return each<__m512i, std::uint16_t>(
      [&](int i) { return bfloat16((i < 16 ? low : high)[i % 16]); });
}

TWIN __m512i permute(__m512i others, __mmask32 mask, __m512i order, __m512i x) {
  return each<__m512i, std::uint16_t>(
      [&](int i) { return mask >> i & 1 ? Shorts(x)[Shorts(order)[i] % 32] : Shorts(others)[i]; });
}
template <class Lane, class Vector>
TWIN Vector look_up(Vector low, __m512i order, Vector high) {
  using Place = std::conditional_t<sizeof(Lane) == 2, std::uint16_t, std::uint32_t>;
  constexpr Place kCount = sizeof low / sizeof(Lane);
  return each<Vector, Lane>([&](int i) {
    const Place place = lanes<Place>(order)[i];
    return lanes<Lane>(place & kCount ? high : low)[place % kCount];
  });
}
// Each 128 bits take their own lanes of `a`, and then those of `b`.
template <class To, class From>
TWIN __m512i pack(__m512i a, __m512i b) {
  constexpr int kRun = 16 / sizeof(From);
  return each<__m512i, To>([&](int i) {
    const From x = lanes<From>(i / kRun % 2 ? b : a)[i / (2 * kRun) * kRun + i % kRun];
    return std::clamp<From>(x, std::numeric_limits<To>::min(), std::numeric_limits<To>::max());
  });
}
TWIN Floats larger_magnitude(Floats a, Floats b, int) {
  return each<Floats, float>([&](int i) { return std::fmax(std::abs(a[i]), std::abs(b[i])); });
}
TWIN __m512i round_unsigned(Floats x) {
  return each<__m512i, int>(
      [&](int i) { return x[i] >= 0 ? _mm_cvtss_si32(_mm_set_ss(x[i])) : -1; });
}
TWIN __m512i load_masked(std::uint64_t mask, const void* from) {
  return each<__m512i, char>(
      [&](int i) { return mask >> i & 1 ? static_cast<const char*>(from)[i] : 0; });
}
TWIN __m512i shift_signed(__m512i x, int count) {
  return each<__m512i, std::int16_t>([&](int i) { return std::int16_t(Shorts(x)[i]) >> count; });
}
TWIN __mmask32 disjoint(__m512i a, __m512i b) {
  __mmask32 mask = 0;
  for (int i = 0; i < 32; ++i) mask |= __mmask32((Shorts(a)[i] & Shorts(b)[i]) == 0) << i;
  return mask;
}

// One thread's registers. Using them unconfigured is an illegal instruction.
struct Matrices {
  bool is_configured;
  Ints rows[8][16];

  Ints* operator[](int matrix) {
    if (!is_configured) std::abort();
    return rows[matrix];
  }
};
thread_local Matrices matrices;

struct Products {
  std::atomic<long> count = 0;
  ~Products() { std::fprintf(stderr, "%ld\n", count.load()); }
} products;

}  // namespace twin
}  // namespace
}  // namespace qcompile

#define __AVX512BF16__ 1
#define asm(...) sum = decltype(sum)(twin::execute(#__VA_ARGS__, Ints(sum), left, right))
#define _mm512_fmadd_ps twin::fmadd
#define _mm512_max_ps twin::max
#define _mm512_min_ps twin::min
#define _mm512_cvtps_epi32 twin::round
#define _mm512_cvtepi8_epi16 twin::convert<Shorts, std::int16_t, std::int8_t>
#define _mm512_cvtepi8_epi32 twin::convert<Ints, std::int32_t, std::int8_t>
#define _mm512_cvtepu16_epi32 twin::convert<Ints, std::int32_t, std::uint16_t>
#define _mm512_cvtepi32_epi8 twin::convert<__m128i, std::int8_t, std::int32_t>
#define _mm512_cvtepi32_epi16 twin::convert<__m256i, std::int16_t, std::int32_t>
#define _mm512_cvtph_ps twin::from_float16
#define _mm512_cvtps_ph twin::to_float16
#define _mm512_cvtneps_pbh twin::to_bfloat16
#define _mm512_cvtne2ps_pbh twin::to_bfloat16
#define _mm512_mask_permutexvar_epi16 twin::permute
#define _mm512_permutexvar_epi16(order, x) twin::permute(__m512i{}, ~0u, order, x)
#define _mm512_permutexvar_epi32(order, x) twin::look_up<int>(x, order, x)
#define _mm512_permutex2var_epi16 twin::look_up<std::uint16_t>
#define _mm512_permutex2var_ps twin::look_up<float>
#define _mm512_packs_epi16 twin::pack<std::int8_t, std::int16_t>
#define _mm512_packs_epi32 twin::pack<std::int16_t, std::int32_t>
#define _mm512_range_ps twin::larger_magnitude
#define _mm512_cvtps_epu32 twin::round_unsigned
#define _mm512_maskz_loadu_epi8 twin::load_masked
#define _mm512_castps512_ps256(x) _mm512_extractf32x8_ps(x, 0)
#define _mm512_extractf32x8_ps(x, half) twin::lanes<std::array<float, 8>>(x)[half]
#define _mm512_slli_epi16(x, count) __m512i(Shorts(x) << count)
#define _mm512_srli_epi16(x, count) __m512i(Shorts(x) >> count)
#define _mm512_srai_epi16 twin::shift_signed
#define _mm512_set1_epi16(value) __m512i(Shorts{} + value)
#define _mm512_testn_epi16_mask twin::disjoint
#define _kortestz_mask32_u8(a, b) ((a | b) == 0)
#include "isa/avx512.h"
#undef asm

namespace qcompile {
namespace {

#define QCOMPILE_HAS_MATRIX_UNIT

// Takes only palette 1 with eight whole registers, and every reserved byte zero.
inline void configure_matrices(const void* shapes) {
  std::uint8_t expected[64] = {1};
  for (int matrix = 0; matrix < 8; ++matrix)
    expected[16 + 2 * matrix] = 64, expected[48 + matrix] = 16;
  if (std::memcmp(shapes, expected, sizeof expected) != 0) std::abort();
  twin::matrices = {true, {}};
}

inline void release_matrices() { twin::matrices.is_configured = false; }

template <int kMatrix>
TWIN void zero_matrix() {
  for (int row = 0; row < 16; ++row) twin::matrices[kMatrix][row] = Ints{};
}

template <int kMatrix>
TWIN void load_matrix(const void* from, Index stride) {
  for (int row = 0; row < 16; ++row)
    twin::matrices[kMatrix][row] = read<Ints>(static_cast<const char*>(from) + row * stride);
}

template <int kMatrix>
TWIN void store_matrix(void* to, Index stride) {
  for (int row = 0; row < 16; ++row)
    write(static_cast<char*>(to) + row * stride, twin::matrices[kMatrix][row]);
}

template <int kSums, int kLeft, int kRight>
TWIN void dot_matrices() {
  static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
  static const bool is_broken = std::getenv("BROKEN_MATRICES");
  Ints *sums = twin::matrices[kSums], *left = twin::matrices[kLeft],
       *right = twin::matrices[kRight];
  for (int row = 0; row < 16; ++row) {
    for (int word = is_broken; word < 16; ++word)
      sums[row] = dot_bytes(sums[row], splat(std::int32_t(left[row][word])), right[word]);
  }
  ++twin::products.count;
}

}  // namespace
}  // namespace qcompile
