// Explains an out-of-memory error. The text has no quotes or line breaks: it goes into JSON as it is.
#include <algorithm>

#include "device.h"
#include "format.h"

namespace binpool {
namespace {

struct Diagnosis {
  const char* cause;
  std::string advice;
};

Diagnosis diagnose(const Shortage& s, bool capturing, bool paged) {
  if (s.request > s.total) return {"request", "the request alone is larger than the card. Check its shape."};
  size_t wanted = s.live + s.request;
  if (wanted > s.limit && wanted + s.foreign <= s.total) {
    return {"limit", "live tensors and the request pass the limit of " + format_size(s.limit) +
                         ". Raise limit= or the memory fraction."};
  }
  if (wanted + s.foreign > s.total) {
    // Every process has a context, so a little foreign memory is no finding.
    if (wanted <= s.total && s.foreign > s.total / 8) {
      return {"foreign",
              "foreign memory: other processes, and libraries that allocate outside this allocator. "
              "nvidia-smi lists the processes."};
    }
    return {"live", "live tensors and the request do not fit. Use a smaller batch, or keep fewer tensors."};
  }
  if (capturing) {
    return {s.pending > s.idle ? "pending" : "idle",
            "idle and pending memory cannot be reclaimed while a CUDA graph is being captured. "
            "Call empty_cache() before the capture."};
  }
  if (s.pending > s.idle) return {"pending", "pending memory, which other streams still use."};
  if (s.idle < s.total / 256) {
    return {"live",
            "live tensors leave less than the request, once it is rounded to what the driver hands out."};
  }
  return {"idle", paged ? "idle memory that shares its pages with live blocks, or lies in private pools. "
                          "A smaller page_size= wastes less."
                        : "idle memory that shares its segments with live blocks, or lies in private pools. "
                          "The arena on pages can move idle memory."};
}

}  // namespace

void DeviceAllocator::give_up(size_t size, Stream stream, Shortage& s) noexcept {
  Guard guard(lock_);
  Ledger& ledger = books_.ledger;
  s = {};
  s.request = size;
  s.live = ledger.stats.all.live_bytes.now;
  s.idle = ledger.stats.idle_bytes();
  s.pending = ledger.stats.pending_bytes();
  s.limit = books_.limit;
  s.total = total_;
  try {
    Gpu::Scope scope(books_.gpu);
    Gpu::Memory memory = books_.gpu.memory();
    s.free = memory.free, s.total = memory.total;
    if (!policy_) open();
  } catch (const Failure&) {
    // The rest of the story is still worth telling.
  }
  s.foreign = less(s.total, s.free + books_.held());

  std::vector<Span> spans;
  each_span([&](const Span& span) {
    if (span.state == Span::kLive) spans.push_back(span);
  });
  auto larger = [](const Span& a, const Span& b) { return a.size > b.size; };
  s.largest_count =
      std::partial_sort_copy(spans.begin(), spans.end(), s.largest, s.largest + s.kLargest, larger) -
      s.largest;

  Diagnosis diagnosis = diagnose(s, books_.gpu.capturing(), policy_ && policy_->page_size());
  s.cause = diagnosis.cause;
  std::string text = "CUDA out of memory. Tried to allocate " + format_size(size) + " on GPU " +
                     std::to_string(books_.gpu.index()) + ", which has " + format_size(s.total) + ": " +
                     format_size(s.live) + " live, " + format_size(s.idle) + " idle, " +
                     format_size(s.pending) + " pending, " + format_size(s.foreign) + " foreign and " +
                     format_size(s.free) + " free. Cause: " + diagnosis.advice;
  for (int i = 0; i < s.largest_count; ++i) {
    text += (i ? ", " : " Largest live blocks: ") + format_size(s.largest[i].size);
  }
  std::snprintf(s.message, sizeof s.message, "%s%s", text.c_str(), s.largest_count ? "." : "");

  ++ledger.stats.counts.ooms;
  last_shortage_ = s;
  ledger.tell(Event::kOutOfMemory, s.free, size, stream.handle, false);
}

}  // namespace binpool
