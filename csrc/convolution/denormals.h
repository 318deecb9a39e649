// Weight decay leaves trained convolutions with channels near 1e-15. Their products are denormal,
// and each takes many times as long, though rounding to int8 then makes it zero.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace qcompile {
namespace {

// This thread takes denormal numbers for zero, for as long as the object lives.
class WithoutDenormals {
 public:
  WithoutDenormals() : before_(mode()) { set_mode(before_ | kFlush); }
  WithoutDenormals(const WithoutDenormals&) = delete;
  ~WithoutDenormals() { set_mode(before_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;  // Results and operands.
  static std::uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t mode() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t mode() { return 0; }
  static void set_mode(std::uint64_t) {}
#endif

  const std::uint64_t before_;
};

}  // namespace
}  // namespace qcompile
