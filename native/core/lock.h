// A lock for sections of tens of nanoseconds that now and then wait on the driver.
//
// Releasing is a plain store, half the cost of a mutex. In return nobody is woken: a waiter spins for
// about one section, then naps. A thread that keeps meeting others naps at once. Taking turns at every
// request would move the allocator's lines between the cores' caches each time, and slow them all.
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
  using Clock = std::chrono::steady_clock;
  static constexpr int kSpins = 4;
  static constexpr std::chrono::microseconds kCrowded{5};  // between one thread's waits

  __attribute__((noinline)) void wait() {
    thread_local Clock::time_point last_wait;
    for (int tries = Clock::now() - last_wait < kCrowded ? kSpins : 0;; ++tries) {
      if (tries < kSpins) {
        for (int i = 0; i < 16; ++i) __builtin_ia32_pause();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(1));
      }
      if (!taken_.load(std::memory_order_relaxed) && !taken_.exchange(true, std::memory_order_acquire)) break;
    }
    last_wait = Clock::now();
  }

  std::atomic<bool> taken_{false};
};

}  // namespace binpool
