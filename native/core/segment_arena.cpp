// The arena on cuMemAlloc segments, for devices without virtual memory and for tools that need plain
// allocations. Memory cannot move: only a wholly idle segment can be given back.
#include <algorithm>

#include "arena.h"

namespace binpool {
namespace {

constexpr size_t kSharedSegment = 16 << 20;  // for large blocks of up to half this

class SegmentArena final : public Arena {
 public:
  using Arena::Arena;

  Block* grow(Lane& lane, size_t request, bool sparing) override {
    Heap heap = heap_for(request);
    size_t size = round_up(request, kGranularity);
    if (sparing && heap == kLargeHeap && size <= kSharedSegment / 2) size = kSharedSegment;
    if (sparing && size > books_.room(true)) return nullptr;
    Block* block = books_.take_segment(size, heap, lane);
    if (!block) return nullptr;
    segments_[block->address] = {block, size};
    file(block);
    return reuse(lane, request);
  }

  Block* reclaim(Lane& lane, size_t request, const Drained&) override {
    size_t size = round_up(request, kGranularity);
    if (size > room_without_idle()) return nullptr;  // a hopeless request leaves the cache as it is
    for (const IdleRun& run : idle_segments()) {
      release(run);
      if (size <= books_.room(true)) break;
    }
    return grow(lane, request, false);
  }

  size_t available() const override {
    return std::max(room_without_idle() / kGranularity * kGranularity, longest_idle_run());
  }

  void trim(const Drained&) override {
    for (const IdleRun& run : idle_segments()) release(run);
  }

  const char* backing() const override { return "malloc"; }

  Extent extent(const Block& block) const override {
    auto segment = std::prev(segments_.upper_bound(block.address));
    return {segment->first, segment->second.size, 0};
  }

  void each_chain(const std::function<void(const Block*)>& visit) const override {
    for (const auto& [address, segment] : segments_) visit(segment.first);
  }

 private:
  struct Segment {
    Block* first;
    size_t size;
  };

  // Largest first, for the fewest driver calls.
  std::vector<IdleRun> idle_segments() const {
    std::vector<IdleRun> idle;
    for (Heap heap : kHeaps) {
      for (const IdleRun& run : idle_runs(heap)) {
        if (!run.first->before && segments_.at(run.begin).size == run.end - run.begin) idle.push_back(run);
      }
    }
    std::sort(idle.begin(), idle.end(), longer);
    return idle;
  }

  size_t room_without_idle() const {
    size_t returned = 0;
    for (const IdleRun& run : idle_segments()) returned += run.end - run.begin;
    return books_.room(false, returned);
  }

  void release(const IdleRun& run) {
    books_.release_segment(run.begin, run.end - run.begin, run.first->heap, run.first->lane->handle);
    books_.blocks.drop(cut_out(run.first, run.begin, run.end));
    segments_.erase(run.begin);
  }

  std::map<Address, Segment> segments_;
};

}  // namespace

std::unique_ptr<Policy> make_segment_arena(Books& books) { return std::make_unique<SegmentArena>(books); }

}  // namespace binpool
