// Products of a few queries with a run of keys or values, read where they lie, in their own type.
// They are in float32: a query in bfloat16 would blur the scores of large keys.
#pragma once

#include "simd/tile.h"

namespace qcompile {
namespace {

// Up to 16 tokens of one head. Each has a whole number of slabs.
struct Run {
  const char* data;
  Type type;
  Index stride;
  Index count;
  const float* scales;  // One for each token of an 8-bit type, else null.

  // The last token stands in for those that are missing, which have no weight.
  QCOMPILE_INLINE Index offset(Index token) const { return std::min(token, count - 1) * stride; }
};

constexpr int kSlab = 2 * kLanes;

// Queries and sums are padded to 16 channels, which a run must not fall short of.
constexpr bool is_whole_slabs(Index size) { return size % std::max(kSlab, 16) == 0; }

// 4 rows of 4 accumulators fill half of AVX-512's registers and all of AVX2's.
constexpr int kRunRows = kLanes == 16 ? 4 : 3;

// Strides are in bytes.
struct RunProduct {
  Run run;
  Index size;
  const float* left;
  Index left_stride;
  float* results;
  Index results_stride;
  const char* ahead;  // A run to fetch meanwhile.

  QCOMPILE_INLINE const float* left_row(int row) const { return left + row * left_stride / 4; }
  QCOMPILE_INLINE float* result(int row) const { return results + row * results_stride / 4; }
};

// Each query's products with 16 keys.
template <class Element, int kRows>
void score_run(const RunProduct& given) {
  constexpr int kKeys = 4;
  const RunProduct product = given;
  Floats partial[kRows][kPanelWidth];
  for (int first = 0; first < kPanelWidth; first += kKeys) {
    Floats sums[kRows][kKeys] = {};
    for (Index i = 0; i < product.size; i += kSlab) {
#pragma GCC unroll 4
      for (int k = 0; k < kKeys; ++k) {
        const Index at = product.run.offset(first + k) + i * Element::kSize;
        for (int b = 0; b < kSlab * Element::kSize; b += kCacheLine)
          __builtin_prefetch(product.ahead + at + b, 0, 2);
        const char* const key = product.run.data + at;
        const Floats low = Element::load(key), high = Element::load(key + kLanes * Element::kSize);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const float* const query = product.left_row(r) + i;
          sums[r][k] = fma(read<Floats>(query), low, sums[r][k]);
          sums[r][k] = fma(read<Floats>(query + kLanes), high, sums[r][k]);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kKeys; ++i)
      partial[i / kKeys][first + i % kKeys] = sums[i / kKeys][i % kKeys];
  }
  for (int r = 0; r < kRows; ++r) {
    for (int k = 0; k < kPanelWidth; k += kLanes)
      write(product.result(r) + k, sum_each(partial[r] + k));
  }
}

// Adds 16 values to each query's sums, by that query's weights.
template <class Element, int kRows>
void gather_run(const RunProduct& given) {
  const RunProduct product = given;
  for (Index i = 0; i < product.size; i += kSlab) {
    Floats sums[kRows][2];
#pragma GCC unroll 8
    for (int s = 0; s < 2 * kRows; ++s)
      sums[s / 2][s % 2] = read<Floats>(product.result(s / 2) + i + s % 2 * kLanes);
#pragma GCC unroll 2
    for (int k = 0; k < kPanelWidth; ++k) {
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) {
        const Index at = product.run.offset(k) + (i + v * kLanes) * Element::kSize;
        if (v * kLanes * Element::kSize % kCacheLine == 0)
          __builtin_prefetch(product.ahead + at, 0, 2);
        const Floats value = Element::load(product.run.data + at);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r)
          sums[r][v] = fma(splat(read<float>(product.left_row(r) + k)), value, sums[r][v]);
      }
    }
#pragma GCC unroll 8
    for (int s = 0; s < 2 * kRows; ++s)
      write(product.result(s / 2) + i + s % 2 * kLanes, sums[s / 2][s % 2]);
  }
}

struct RunKernels {
  void (*score)(const RunProduct&);
  void (*gather)(const RunProduct&);
};

template <int kRows = kRunRows>
RunKernels run_kernels(Type type, Index rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return run_kernels<kRows - 1>(type, rows);
  }
  return with_element(type, [](auto element) {
    using Element = decltype(element);
    return RunKernels{score_run<Element, kRows>, gather_run<Element, kRows>};
  });
}

}  // namespace
}  // namespace qcompile
