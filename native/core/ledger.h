// The statistics and the observer: every change of a block's or a piece's state is entered here.
#pragma once

#include <map>

#include "lanes.h"

namespace binpool {

// One row of the statistics by bin.
struct BinStats {
  Gauge live_bytes;
  int64_t hits = 0, misses = 0, driver_calls = 0;
};

class Ledger {
 public:
  static constexpr unsigned kRows = 64;

  explicit Ledger(int device) : device_(device) {}

  Stats stats;  // `hits` and `misses` are kept by row, and summed by `totals`
  BinStats rows[kRows];
  int64_t recent_peak = 0;  // of live bytes; restarted by `measure`, apart from the user's peak
  Observer* observer = nullptr;

  void allocated(const Block& block) {
    count_allocated(block.size, block.requested);
    rows[block.bin].live_bytes.add(block.size);
    if (observer) tell(Event::kAlloc, block, block.lane->handle);
  }

  void freed(const Block& block) {
    count_freed(block.size);
    rows[block.bin].live_bytes.remove(block.size);
    if (observer) tell(Event::kFree, block, block.lane->handle);
  }

  void reusable(const Block& block) {
    count_reusable(block.size, block.requested);
    if (observer) tell(Event::kReusable, block, block.lane->handle);
  }

  void hold(Heap heap, size_t bytes);
  void let_go(Heap heap, size_t bytes);
  void tell(Event::Kind kind, const Block& block, void* stream) const;
  void tell(Event::Kind kind, Address address, size_t size, void* stream, bool paged) const;

  void note_guest(const Event& event);
  void visit_guests(Visitor& visitor) const;

  Stats totals() const;
  void reset_peaks();
  void reset_totals();

 private:
  Gauges& part(Heap heap) { return heap == kSmallHeap ? stats.small : stats.large; }

  void count_allocated(size_t size, size_t requested) {
    auto count = [&](Gauges& gauges) {
      gauges.live_bytes.add(size);
      gauges.live_blocks.add(1);
      gauges.requested_bytes.add(requested);
      gauges.active_bytes.add(size);
      gauges.active_blocks.add(1);
    };
    count(stats.all);
    count(part(heap_for(size)));
    recent_peak = std::max(recent_peak, stats.all.live_bytes.now);
  }

  void count_freed(size_t size) {
    for (Gauges* gauges : {&stats.all, &part(heap_for(size))}) {
      gauges->live_bytes.remove(size);
      gauges->live_blocks.remove(1);
    }
  }

  void count_reusable(size_t size, size_t requested) {
    for (Gauges* gauges : {&stats.all, &part(heap_for(size))}) {
      gauges->requested_bytes.remove(requested);
      gauges->active_bytes.remove(size);
      gauges->active_blocks.remove(1);
    }
  }

  void add_guest_segment(Span span, Address begin, Address end);
  void remove_guest_segments(Address begin, Address end);

  template <class Change>
  void each_gauge(Change change);

  int device_;
  std::map<Address, Span> guest_blocks_, guest_segments_;
};

}  // namespace binpool
