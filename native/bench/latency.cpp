// Times allocate-and-free pairs through torch's C++ allocator interface, whichever allocator is installed.
#include <c10/cuda/CUDACachingAllocator.h>
#include <time.h>

#include <vector>

namespace {

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

}  // namespace

// Each step frees the block in `slots[i]` and allocates `sizes[i]` bytes there. The first `live` steps fill
// the slots; the rest run `passes` times, and the seconds of each pass go to `seconds`. Returns null or an
// error.
extern "C" const char* binpool_bench_latency(int64_t live, int64_t steps, const int64_t* slots,
                                             const int64_t* sizes, int64_t passes, double* seconds) {
  static std::string failure;
  try {
    c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
    std::vector<c10::DataPtr> blocks(live);
    for (int64_t i = 0; i < live; ++i) blocks[slots[i]] = allocator->allocate(sizes[i]);
    for (int64_t pass = 0; pass < passes; ++pass) {
      double start = thread_seconds();
      for (int64_t i = live; i < steps; ++i) {
        blocks[slots[i]].clear();
        blocks[slots[i]] = allocator->allocate(sizes[i]);
      }
      seconds[pass] = thread_seconds() - start;
    }
    return nullptr;
  } catch (const c10::Error& error) {
    return (failure = error.what_without_backtrace()).c_str();
  }
}
