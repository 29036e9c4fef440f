// What only C++ can ask of torch's allocator: a trace tracker, and a thread that does not hold the GIL.
#include <c10/cuda/CUDACachingAllocator.h>

namespace torch_alloc = c10::cuda::CUDACachingAllocator;

// Calls `mapped` with each range whose memory is about to go.
extern "C" void watch_unmapping(void (*mapped)(size_t address, size_t size)) {
  torch_alloc::attachAllocatorTraceTracker([=](const torch_alloc::TraceEntry& entry) {
    if (entry.action_ == entry.SEGMENT_UNMAP || entry.action_ == entry.SEGMENT_FREE)
      mapped(entry.addr_, entry.size_);
  });
}

extern "C" void churn(int times) {
  while (times--) torch_alloc::get()->allocate(4096);
}
