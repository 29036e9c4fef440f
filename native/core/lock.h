// A lock for sections of tens of nanoseconds that now and then wait on the driver.
//
// Releasing is a plain store, half the cost of a mutex. In return nobody is woken: a waiter spins for
// about one section, then naps, which also lets the holder keep the allocator's lines in its own cache.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace binpool {

class Lock {
 public:
  void lock() {
    if (taken_.exchange(true, std::memory_order_acquire)) wait();
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  static constexpr int kSpins = 4;

  __attribute__((noinline)) void wait() {
    for (int tries = 0;; ++tries) {
      if (tries < kSpins) {
        for (int i = 0; i < 16; ++i) __builtin_ia32_pause();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(1));
      }
      if (!taken_.load(std::memory_order_relaxed) && !taken_.exchange(true, std::memory_order_acquire))
        return;
    }
  }

  std::atomic<bool> taken_{false};
};

}  // namespace binpool
