// Products of a few queries with a chunk of keys or values, read where they lie.
//
// A row's sums are added in one order, whatever rows share its tile.
#pragma once

#include "attention/run_formats.h"
#include "runtime/team.h"

namespace qcompile {
namespace {

constexpr Index kRun = 16;

// One chunk's keys and values stay in the L2 cache, from their fetch to the last row's use.
constexpr Index kChunk = 256;

// 4 rows of 4 accumulators fill half of AVX-512's registers, and 3 most of AVX2's.
constexpr int kRunRows = kLanes == 8 ? 3 : 4;

// Where a chunk's keys or values lie. Each token has a whole number of slabs.
struct Runs {
  Runs(Type type, Index stride, Index count) : type(type), stride(stride), count(count) {}

  static Runs evenly(const char* first, Type type, Index stride, Index count) {
    Runs runs(type, stride, count);
    for (Index run = 0; run * kRun < count; ++run) {
      runs.data[run] = first + run * kRun * stride;
      runs.scales[run] = nullptr;
    }
    return runs;
  }

  QCOMPILE_INLINE Floats scales_at(std::size_t token) const {
    return read<Floats>(scales[token / kRun] + token % kRun);
  }

  // Starts to fetch a run's scales, and gives its tokens. The last run stands in for later ones.
  QCOMPILE_INLINE const char* approach(std::size_t token) const {
    const std::size_t run = std::min<std::size_t>(token, count - 1) / kRun;
    if (scales[run]) __builtin_prefetch(scales[run], 0, 2);
    return data[run];
  }

  Type type;
  Index stride;
  Index count;
  const char* data[kChunk / kRun];
  const float* scales[kChunk / kRun];  // For an 8-bit type, else null.
};

// Tokens count from the chunk's start, and the strides of rows are in floats.
struct RunProduct {
  const Runs& runs;
  Range tokens;
  Index size;
  const float* left;
  Index left_stride;
  float* results;
  Index results_stride;
  const Runs& ahead;  // What to fetch meanwhile.
};

template <class Format>
QCOMPILE_INLINE void fetch_slab(const char* slab) {
  for (int at = 0; at < kSlab * Format::kSize; at += kCacheLine)
    __builtin_prefetch(slab + at, 0, 2);
}

// Each query's products with whole vectors of keys. The last key stands in for missing ones.
template <class Format, int kRows>
void score_runs(const RunProduct& given) {
  using Sums = typename Format::Sums;
  constexpr int kKeys = kLanes == 8 && kRows > 1 ? 2 : 4, kParts = 2 / Format::kPerWord;
  const RunProduct product = given;
  const Index stride = product.runs.stride, bytes = product.size * Format::kSize,
              ahead_stride = product.ahead.stride;
  for (std::size_t first = product.tokens.begin; Index(first) < product.tokens.end;
       first += kLanes) {
    const char* const run = product.runs.data[first / kRun] + first % kRun * stride;
    const char* const last = run + std::min<Index>(product.runs.count - 1 - first, kRun) * stride;
    const char* ahead = product.ahead.approach(first) + first % kRun * ahead_stride;
    Sums partial[kRows][kLanes];
    for (int lane = 0; lane < kLanes; lane += kKeys, ahead += kKeys * ahead_stride) {
      const char* keys[kKeys];
#pragma GCC unroll 4
      for (int k = 0; k < kKeys; ++k) keys[k] = std::min(run + (lane + k) * stride, last);
      Sums sums[kRows][kKeys] = {};
      const float* query = product.left;
      for (Index at = 0; at < bytes; at += kSlab * Format::kSize, query += kParts * kLanes) {
        Slab slabs[kKeys];
#pragma GCC unroll 4
        for (int k = 0; k < kKeys; ++k) {
          if (at % kCacheLine == 0) fetch_slab<Format>(ahead + k * ahead_stride + at);
          slabs[k] = Format::read_key(keys[k] + at);
        }
#pragma GCC unroll 8
        for (int i = 0; i < kParts * kRows; ++i) {
          const int part = i / kRows, r = i % kRows;
          const Ints words = read<Ints>(query + r * product.left_stride + part * kLanes);
#pragma GCC unroll 4
          for (int k = 0; k < kKeys; ++k)
            sums[r][k] = Format::dot(sums[r][k], words, slabs[k][part]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kKeys; ++i)
        partial[i / kKeys][lane + i % kKeys] = sums[i / kKeys][i % kKeys];
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      write(product.results + r * product.results_stride + first,
            __builtin_convertvector(sum_each(partial[r]), Floats));
    }
  }
}

// Adds the values of just these tokens to each query's sums, by that query's weights.
template <class Format, int kRows>
void gather_runs(const RunProduct& given) {
  using Sums = typename Format::Sums;
  const RunProduct product = given;
  const Index stride = product.runs.stride, ahead_stride = product.ahead.stride;
  for (std::size_t first = product.tokens.begin, end; Index(first) < product.tokens.end;
       first = end) {
    end = std::min<Index>(first / kRun * kRun + kRun, product.tokens.end);
    const char* const run = product.runs.data[first / kRun] + first % kRun * stride;
    const char* const ahead_run = product.ahead.approach(first);
    for (Index i = 0; i < product.size; i += kSlab) {
      float* const results = product.results + i;
      Sums sums[kRows][2];
#pragma GCC unroll 8
      for (int s = 0; s < 2 * kRows; ++s)
        sums[s / 2][s % 2] = read<Sums>(results + s / 2 * product.results_stride + s % 2 * kLanes);
      const char *value = run + i * Format::kSize, *ahead = ahead_run + i * Format::kSize;
      const std::size_t end_word = end / Format::kPerWord;
#pragma GCC unroll 2
      for (std::size_t word = first / Format::kPerWord; word < end_word; ++word) {
#pragma GCC unroll 2
        for (int k = 0; k < Format::kPerWord; ++k, ahead += ahead_stride) fetch_slab<Format>(ahead);
        const Slab slab = Format::read_values(value, stride);
        value += Format::kPerWord * stride;
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const Ints weight =
              splat(read<std::int32_t>(product.left + r * product.left_stride + word));
          for (int v = 0; v < 2; ++v) sums[r][v] = Format::dot(sums[r][v], weight, slab[v]);
        }
      }
#pragma GCC unroll 8
      for (int s = 0; s < 2 * kRows; ++s)
        write(results + s / 2 * product.results_stride + s % 2 * kLanes, sums[s / 2][s % 2]);
    }
  }
}

// A format's functions, so that the code around them is compiled once.
struct RunKernels {
  using Kernel = void (*)(const RunProduct&);

  template <class Format, int... kRow>
  static constexpr RunKernels of(std::integer_sequence<int, kRow...>) {
    return {{score_runs<Format, kRow + 1>...},
            {gather_runs<Format, kRow + 1>...},
            Format::round,
            Format::finish,
            Format::kUnit,
            Format::kPerWord};
  }

  Kernel score[kRunRows];  // By the count of rows, less one.
  Kernel gather[kRunRows];
  float (*round)(float*, Range);
  void (*finish)(float*, Index, float);
  float unit;
  Index tokens_per_word;
};

const RunKernels* run_kernels(Type type, Index size, bool may_round) {
  return with_run_format(type, size, may_round, [](auto format) {
    static constexpr auto kKernels =
        RunKernels::of<decltype(format)>(std::make_integer_sequence<int, kRunRows>{});
    return &kKernels;
  });
}

}  // namespace
}  // namespace qcompile
