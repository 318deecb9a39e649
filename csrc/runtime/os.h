// Every call to the operating system: the declarations, and then each system's definitions.
#pragma once

#include <cstddef>
#include <string_view>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#elif defined(__APPLE__)
#include <dlfcn.h>
#include <mach-o/dyld.h>
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <dlfcn.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#error "qcompile builds for Linux, macOS and Windows; add this system to runtime/os.h"
#endif

namespace qcompile::os {

// A function of the OpenMP runtime that torch calls, or null. This loads no library.
inline void* find_openmp_function(const char* name);

// Has `release_threads` called before each fork, where the runtime does not see to that itself.
inline void before_fork(void (*release_threads)());

// Only advice, for a range of whole huge pages.
inline void use_huge_pages(void* data, std::size_t size);

// Whether this process may use AMX's registers from now on.
inline bool request_amx();

// Only the operating system may ask an Arm CPU what it has.
struct ArmFeatures {
  bool dot_product = false;
  bool i8mm = false;
};
inline ArmFeatures arm_features();

#if defined(_WIN32)

inline void* find_openmp_function(const char* name) {
  const HMODULE runtime = GetModuleHandleW(L"libiomp5md.dll");
  return runtime ? reinterpret_cast<void*>(GetProcAddress(runtime, name)) : nullptr;
}

inline void before_fork(void (*)()) {}

// They take a privilege that users do not have.
inline void use_huge_pages(void*, std::size_t) {}

inline bool request_amx() { return false; }
inline ArmFeatures arm_features() { return {}; }

#elif defined(__APPLE__)

// Other packages load a libomp of their own, so this searches only what torch's library links.
inline void* find_openmp_function(const char* name) {
  for (unsigned image = 0; const char* const path = _dyld_get_image_name(image); ++image) {
    const std::string_view text = path;
    if (text.substr(text.rfind('/') + 1) != "libtorch_cpu.dylib") continue;
    if (void* const torch = dlopen(path, RTLD_LAZY | RTLD_NOLOAD)) return dlsym(torch, name);
  }
  return nullptr;
}

inline void before_fork(void (*)()) {}
inline void use_huge_pages(void*, std::size_t) {}
inline bool request_amx() { return false; }

inline ArmFeatures arm_features() {
  const auto has = [](const char* feature) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM")};
}

#else

// In the order in which the loader resolved torch's own calls, so LD_PRELOAD holds for both.
inline void* find_openmp_function(const char* name) {
  if (void* const function = dlsym(RTLD_DEFAULT, name)) return function;
  void* const torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return torch ? dlsym(torch, name) : nullptr;
}

// A child that inherits libgomp's pool waits for threads that it does not have.
inline void before_fork(void (*release_threads)()) {
  pthread_atfork(release_threads, nullptr, nullptr);
}

inline void use_huge_pages(void* data, std::size_t size) { madvise(data, size, MADV_HUGEPAGE); }

// Linux gives the registers only to a process that asks, since they enlarge its signal frames.
inline bool request_amx() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

inline ArmFeatures arm_features() {
#ifdef __aarch64__
  constexpr unsigned kHasI8mm = 1 << 13;  // Older C libraries have no name for it.
  return {(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, (getauxval(AT_HWCAP2) & kHasI8mm) != 0};
#else
  return {};
#endif
}

#endif

}  // namespace qcompile::os
