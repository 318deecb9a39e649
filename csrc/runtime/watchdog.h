// Lets Ctrl-C end a long call.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "runtime/schedule.h"

namespace qcompile {
namespace {

using Clock = std::chrono::steady_clock;

class Watchdog {
 public:
  explicit Watchdog(const Call& call) : is_interrupted_(call.is_interrupted) {}

  // Any thread may ask. Only the one that made the call can find out.
  bool poll() {
    if (is_interrupted_ && std::this_thread::get_id() == caller_ && !is_set() &&
        Clock::now() > due_) {
      is_set_ = is_interrupted_();
      due_ = Clock::now() + kPeriod;
    }
    return is_set();
  }

  bool is_set() const { return is_set_.load(std::memory_order_relaxed); }

 private:
  // Asking takes the GIL, for which another thread can make the whole team wait 5 ms.
  static constexpr std::chrono::milliseconds kPeriod{250};

  bool (*const is_interrupted_)();
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point due_ = Clock::now() + kPeriod;
  std::atomic<bool> is_set_{false};
};

}  // namespace
}  // namespace qcompile
