// What an x86 CPU has. `__builtin_cpu_supports` knows too few names in Clang 14, and needs a
// library that Windows does not link.
#pragma once

#include <cpuid.h>

namespace qcompile {

// Each stands for all that the instruction set of its name is compiled with.
struct X86Features {
  bool avx2 = false;
  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool amx = false;
};

inline X86Features x86_features() {
  struct Registers {
    unsigned eax, ebx, ecx, edx;
  };
  const auto ask = [](unsigned leaf, unsigned subleaf) {
    Registers answer{};
    __get_cpuid_count(leaf, subleaf, &answer.eax, &answer.ebx, &answer.ecx, &answer.edx);
    return answer;
  };
  const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const Registers basic = ask(1, 0), extended = ask(7, 0), newer = ask(7, 1);
  if (!all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};

  // The registers that the operating system saves when it switches threads.
  constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe0;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");

  // GCC and Clang name these bits differently.
  constexpr unsigned kAmxTileAndInt8 = 3 << 24;
  X86Features has;
  has.avx2 = all(saved, kAvxState) && all(extended.ebx, bit_AVX2);
  has.avx_vnni = has.avx2 && all(newer.eax, bit_AVXVNNI);
  has.avx512_vnni = has.avx2 && all(saved, kAvx512State) && all(extended.ecx, bit_AVX512VNNI) &&
                    all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.avx512_bf16 = has.avx512_vnni && all(newer.eax, bit_AVX512BF16);
  has.amx = has.avx512_bf16 && all(extended.edx, kAmxTileAndInt8);
  return has;
}

}  // namespace qcompile
