// Which of the compiled instruction sets this CPU can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "runtime/os.h"
#include "runtime/schedule.h"
#ifdef __x86_64__
#include "runtime/x86_features.h"
#endif

namespace qcompile {

extern const Target portable, avx2, avx_vnni, avx512_vnni, avx512_bf16, amx, neon_dot, neon_i8mm;

// Part of `amx`, so it needs AVX-512 and the unit's registers.
bool has_working_matrices();

// Fastest first.
inline std::vector<std::pair<std::string, Target>> targets() {
  std::vector<std::pair<std::string, Target>> found;
#if defined(__x86_64__)
  const X86Features has = x86_features();
#ifdef QCOMPILE_WITH_AMX
  if (has.amx && os::request_amx() && has_working_matrices()) found.emplace_back("amx", amx);
#endif
  if (has.avx512_bf16) found.emplace_back("avx512_bf16", avx512_bf16);
  if (has.avx512_vnni) found.emplace_back("avx512_vnni", avx512_vnni);
  if (has.avx_vnni) found.emplace_back("avx_vnni", avx_vnni);
  if (has.avx2) found.emplace_back("avx2", avx2);
#elif defined(__aarch64__)
  const os::ArmFeatures has = os::arm_features();
  if (has.dot_product && has.i8mm) found.emplace_back("neon_i8mm", neon_i8mm);
  if (has.dot_product) found.emplace_back("neon_dot", neon_dot);
#endif
  found.emplace_back("portable", portable);
  return found;
}

}  // namespace qcompile
