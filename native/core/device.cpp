#include "device.h"

#include <cstdio>

namespace binpool {
namespace {

void report(Status& status, Status::Code code, const char* message) {
  status.code = code;
  std::snprintf(status.message, sizeof status.message, "%s", message);
}

}  // namespace

DeviceAllocator::DeviceAllocator(int device, const Options& options)
    : books_(device, options), pending_(books_.ledger.stats.counts, books_.fence.has_events()) {}

template <class Work>
void DeviceAllocator::guarded(Status& status, Work work) noexcept {
  if (forked.load(std::memory_order_relaxed)) {
    return report(status, Status::kInvalid,
                  "CUDA cannot be used in a forked child; use the spawn start method");
  }
  try {
    Guard guard(lock_);
    work();
  } catch (const Failure& failure) {
    report(status, failure.code, failure.what());
  } catch (const std::exception& error) {
    report(status, Status::kInvalid, error.what());
  }
}

// The fast path.

Address DeviceAllocator::allocate(size_t size, Stream stream, Status& status) noexcept {
  Address address = 0;
  if (size > kMaxRequest) report(status, Status::kOutOfMemory, "");
  if (size == 0 || size > kMaxRequest) return 0;
  guarded(status, [&] {
    if (!policy_) open();
    if (pending_.pollable()) poll_pending();
    live_.reserve();
    Lane& lane = books_.lanes.of(stream);
    Block* block = policy_->take(lane, size);
    bool hit = block;
    if (!hit && !(block = miss(lane, size, stream))) return report(status, Status::kOutOfMemory, "");
    block->state = Block::kLive;
    block->requested = size;
    block->waits = 0;
    block->bin = policy_->row(block->size);
    ++lane.blocks;
    live_.insert(block);
    books_.ledger.rows[block->bin].hits += hit;
    books_.ledger.allocated(*block);
    address = block->address;
  });
  return address;
}

size_t DeviceAllocator::free(Address address) noexcept {
  if (forked.load(std::memory_order_relaxed)) return kAlignment;  // the parent's block, and its business
  Guard guard(lock_);
  Block* block = live_.remove(address);
  if (!block) return 0;
  size_t size = block->requested;
  books_.ledger.freed(*block);
  block->waits ? retire(block) : release(block);
  return size;
}

inline void DeviceAllocator::release(Block* block) {
  books_.ledger.reusable(*block);
  --block->lane->blocks;
  policy_->put(block);
}

// The slow path.

void DeviceAllocator::open() {
  Gpu::Scope scope(books_.gpu);
  total_ = books_.gpu.memory().total;
  const Options& options = books_.options;
  if (options.policy == Options::kCub) {
    policy_ = make_cub_cache(books_);
  } else if (options.backing != Options::kMalloc && books_.gpu.has(cu::kAttributeVirtualMemory)) {
    policy_ = make_paged_arena(books_);
  } else if (options.backing != Options::kPages) {
    policy_ = make_segment_arena(books_);
  } else {
    throw Failure(Status::kInvalid,
                  "this device has no virtual memory management; use backing=\"malloc\" or \"auto\"");
  }
}

__attribute__((noinline)) Block* DeviceAllocator::miss(Lane& lane, size_t size, Stream stream) {
  const int64_t& calls = books_.ledger.stats.counts.driver_calls;
  int64_t calls_before = calls;
  if (books_.fence.has_events() && policy_->others_have_idle(lane, size)) advance_fence(stream);
  Block* block = policy_->reuse(lane, size);
  if (!block && size <= std::min(total_, books_.limit)) block = search(lane, size, stream);
  BinStats& row = books_.ledger.rows[policy_->row(block ? block->size : std::max(size, kAlignment))];
  ++(block && calls == calls_before ? row.hits : row.misses);
  row.driver_calls += calls - calls_before;
  return block;
}

// Done even if memory that was cleared earlier would serve: then the next event is under way, or finished,
// by the time that runs out.
void DeviceAllocator::advance_fence(Stream stream) {
  Gpu::Quiet quiet(books_.gpu);
  if (!quiet) return;
  Gpu::Scope scope(books_.gpu);
  if (is_capturing(stream.handle)) return;
  books_.fence.poll();
  if (books_.fence.mark(1)) books_.fence.poll();
}

// Everything that takes memory from the driver or waits, cheapest first.
Block* DeviceAllocator::search(Lane& lane, size_t size, Stream stream) {
  Gpu::Scope scope(books_.gpu);
  Block* block = policy_->grow(lane, size, true);
  if (block) return block;

  const Stats& stats = books_.ledger.stats;
  if (stats.idle_bytes() + stats.pending_bytes() > 0 && !is_capturing(stream.handle)) {
    if (Drained drained(books_, pending_.devices()); drained) {
      ++books_.ledger.stats.counts.reclaims;
      finish_pending(drained);
      if ((block = policy_->reuse(lane, size)) || (block = policy_->reclaim(lane, size, drained)))
        return block;
    }
  }
  if ((block = policy_->grow(lane, size, false))) return block;
  return policy_->borrow(lane, size);
}

// Blocks that other streams use.

bool DeviceAllocator::record_stream(Address address, Stream stream) noexcept {
  if (forked) return true;
  Guard guard(lock_);
  Block* block = live_.find(address);
  if (!block) return false;
  try {
    if (stream.device == books_.gpu.index() && books_.lanes.key_of(stream) == block->lane->key) return true;
  } catch (const Failure&) {
    // Waiting for a stream that we could not identify is always safe.
  }
  pending_.add_use(*block, stream);
  books_.ledger.tell(Event::kUse, *block, stream.handle);
  return true;
}

__attribute__((noinline)) void DeviceAllocator::retire(Block* block) {
  pending_.start(*block);
  if (exiting) return;
  try {
    poll_pending();
  } catch (const Failure&) {
    // The block stays pending. The next request tries again, and can report the error.
  }
}

__attribute__((noinline)) void DeviceAllocator::poll_pending() {
  if (books_.gpu.capturing()) return;
  try {
    pending_.poll(done_);
  } catch (const Failure&) {
    release_done();
    throw;
  }
  release_done();
}

void DeviceAllocator::finish_pending(const Drained&) {
  pending_.finish_all(done_);
  release_done();
  books_.fence.synchronized();  // no work can have been given these blocks since the device was drained
}

void DeviceAllocator::release_done() {
  for (Block* block : done_) release(block);
  done_.clear();
}

// Housekeeping.

void DeviceAllocator::trim(Status& status) noexcept {
  guarded(status, [&] {
    bool all_live = books_.held() && int64_t(books_.held()) == books_.ledger.stats.all.live_bytes.now;
    if (!policy_ || all_live) return;
    Gpu::Scope scope(books_.gpu);
    if (Drained drained(books_, pending_.devices()); drained) {
      finish_pending(drained);
      policy_->trim(drained);
    }
  });
}

void DeviceAllocator::close(Status& status) noexcept {
  std::vector<Address> addresses;
  guarded(status, [&] { live_.each([&](const Block* block) { addresses.push_back(block->address); }); });
  for (Address address : addresses) free(address);
  trim(status);
  if (status.code == Status::kOk && books_.held()) {
    report(status, Status::kInvalid, "memory cannot be released while a graph capture is open");
  }
}

size_t DeviceAllocator::available(Status& status) noexcept {
  size_t bytes = 0;
  guarded(status, [&] {
    if (!policy_) open();
    Gpu::Scope scope(books_.gpu);
    bytes = books_.gpu.capturing() ? books_.room(false) : policy_->available();
  });
  return bytes;
}

void DeviceAllocator::set_limit(size_t bytes) noexcept {
  Guard guard(lock_);
  books_.limit = std::min<size_t>(bytes, books_.options.limit);
}

size_t DeviceAllocator::limit() noexcept {
  Guard guard(lock_);
  return books_.limit;
}

void DeviceAllocator::add_peer(int device, Status& status) noexcept {
  guarded(status, [&] {
    if (device == books_.gpu.index()) return;
    books_.peers.insert(device);  // first: if granting stops half way, it must still be synchronised
    if (!policy_) return;
    Gpu::Scope scope(books_.gpu);
    policy_->add_peer(device);
  });
}

bool DeviceAllocator::extent(Address address, Extent& extent) noexcept {
  Guard guard(lock_);
  Block* block = live_.find(address);
  if (block) extent = policy_->extent(*block);
  return block;
}

int DeviceAllocator::export_page(Address page, Status& status) noexcept {
  int descriptor = -1;
  guarded(status, [&] {
    Gpu::Scope scope(books_.gpu);
    descriptor = policy_->export_page(page);
  });
  return descriptor;
}

}  // namespace binpool
