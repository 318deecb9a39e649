// The two roofs, as a library for roofs.py: int8 operations and bytes read, per second.
#include <immintrin.h>
#include <omp.h>
#include <stddef.h>

double int8_rate(void) {
  enum { kChains = 12, kRounds = 10000000 };
  const double start = omp_get_wtime();
#pragma omp parallel
  {
#ifdef __AVX512VNNI__
#define OPERATIONS 128
#define STEP(sum) __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(ones))
    __m512i ones = _mm512_set1_epi8(1), sums[kChains] = {0};
#else
#define OPERATIONS 64
#define STEP(sum) \
  __asm__ volatile("vpmaddubsw %1, %0, %0; vpmaddwd %1, %0, %0" : "+x"(sum) : "x"(ones))
    __m256i ones = _mm256_set1_epi8(1), sums[kChains] = {0};
#endif
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (int chain = 0; chain < kChains; ++chain) STEP(sums[chain]);
    }
  }
  return (double)OPERATIONS * kChains * kRounds * omp_get_max_threads() / (omp_get_wtime() - start);
}

// Touches each cache line of `data`, which is far larger than the caches, in four streams a thread.
double read_rate(const char* data, size_t size) {
  const size_t stream = size / omp_get_max_threads() / 4 / 64 * 64;
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    const volatile char* own = data + 4 * stream * omp_get_thread_num();
    for (size_t line = 0; line < stream; line += 64) {
      own[line], own[line + stream], own[line + 2 * stream], own[line + 3 * stream];
    }
  }
  return size / (omp_get_wtime() - start);
}
