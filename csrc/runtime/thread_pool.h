// Torch's OpenMP threads.
//
// `#pragma omp` would link the compiler's runtime, which need not be torch's. Two pools spin
// against each other, and two copies of libomp end the process. So this makes the calls that a
// compiler would emit, to the runtime that is already loaded.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "runtime/os.h"

namespace qcompile {

class ThreadPool {
 public:
  // `find` gives the address of one of the runtime's functions, or null.
  explicit ThreadPool(void* (*find)(const char* name)) {
    const auto bind = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(find(name));
      return function != nullptr;
    };
    const bool can_start =
        bind(gnu_parallel_, "GOMP_parallel") ||
        (bind(intel_fork_, "__kmpc_fork_call") && bind(intel_caller_, "__kmpc_global_thread_num") &&
         bind(intel_set_threads_, "__kmpc_push_num_threads"));
    if (!can_start || !bind(index_, "omp_get_thread_num") || !bind(size_, "omp_get_num_threads"))
      throw std::runtime_error("torch has loaded no OpenMP runtime; install one of its own wheels");
    bind(pause_, "omp_pause_resource_all");
  }

  static const ThreadPool& of_torch() {
    static const ThreadPool pool(os::find_openmp_function);
    return pool;
  }

  // Calls `body(index, size)` on at most `threads` threads, with this one as the first. An
  // exception that left it would end the process.
  template <class Body>
  void run(int threads, Body body) const {
    auto task = [&] { body(index_(), size_()); };
    using Task = decltype(task);
    if (gnu_parallel_) {
      gnu_parallel_([](void* task) { (*static_cast<Task*>(task))(); }, &task, threads, 0);
    } else {
      intel_set_threads_(&kNowhere, intel_caller_(&kNowhere), threads);
      intel_fork_(
          &kNowhere, 1, [](int*, int*, void* task) { (*static_cast<Task*>(task))(); }, &task);
    }
  }

  // The next `run`, or torch's next operator, starts them again.
  void release_threads() const {
    constexpr int kKeepSettings = 1;  // omp_pause_soft
    if (pause_) pause_(kKeepSettings);
  }

 private:
  // Intel's `ident_t`: where in the source a call stands.
  struct Location {
    std::int32_t words[4];
    const char* description;
  };
  static constexpr std::int32_t kFromC = 2;
  static constexpr Location kNowhere{{0, kFromC, 0, 0}, ";unknown;unknown;0;0;;"};

  int (*index_)() = nullptr;
  int (*size_)() = nullptr;
  int (*pause_)(int kind) = nullptr;
  // Every runtime on Linux and macOS has GCC's entry. On Windows there are only Intel's.
  void (*gnu_parallel_)(void (*)(void*), void* argument, unsigned threads,
                        unsigned flags) = nullptr;
  int (*intel_caller_)(const Location*) = nullptr;
  void (*intel_set_threads_)(const Location*, int caller, int threads) = nullptr;
  void (*intel_fork_)(const Location*, int arguments, void (*)(int*, int*, void*), ...) = nullptr;
};

}  // namespace qcompile
