// Which of the compiled instruction sets this CPU can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "runtime/schedule.h"

namespace qcompile {

extern const Target portable, avx2, avx_vnni, avx512_vnni, avx512_bf16, amx, neon_dot, neon_i8mm;

// Part of `amx`, so it needs AVX-512.
bool has_working_matrices();

// Fastest first.
inline std::vector<std::pair<std::string, Target>> targets() {
  std::vector<std::pair<std::string, Target>> found;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c");
  const bool has_vnni = has_avx2 && __builtin_cpu_supports("avx512vnni") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
#ifdef QCOMPILE_WITH_AMX
  if (has_bf16 && has_working_matrices()) found.emplace_back("amx", amx);
#endif
  if (has_bf16) found.emplace_back("avx512_bf16", avx512_bf16);
  if (has_vnni) found.emplace_back("avx512_vnni", avx512_vnni);
  if (has_avx2 && __builtin_cpu_supports("avxvnni")) found.emplace_back("avx_vnni", avx_vnni);
  if (has_avx2) found.emplace_back("avx2", avx2);
#elif defined(__aarch64__) && defined(__linux__)
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (has_dot && getauxval(AT_HWCAP2) & HWCAP2_I8MM) found.emplace_back("neon_i8mm", neon_i8mm);
  if (has_dot) found.emplace_back("neon_dot", neon_dot);
#endif
  found.emplace_back("portable", portable);
  return found;
}

}  // namespace qcompile
