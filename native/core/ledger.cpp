#include "ledger.h"

namespace binpool {

void Ledger::hold(Heap heap, size_t bytes) {
  for (Gauges* gauges : {&stats.all, &part(heap)}) {
    gauges->held_bytes.add(bytes);
    gauges->held_pieces.add(1);
  }
}

void Ledger::let_go(Heap heap, size_t bytes) {
  for (Gauges* gauges : {&stats.all, &part(heap)}) {
    gauges->held_bytes.remove(bytes);
    gauges->held_pieces.remove(1);
  }
}

void Ledger::tell(Event::Kind kind, const Block& block, void* stream) const {
  if (observer)
    observer->on({kind, device_, block.address, block.size, block.requested, stream, false, false, 0});
}

void Ledger::tell(Event::Kind kind, Address address, size_t size, void* stream, bool paged) const {
  size_t requested = kind == Event::kOutOfMemory ? size : 0;
  if (observer) observer->on({kind, device_, address, size, requested, stream, paged, false, 0});
}

void Ledger::add_guest_segment(Span span, Address begin, Address end) {
  if (begin >= end) return;
  span.state = Span::kGuestSegment;
  span.address = begin;
  span.size = end - begin;
  guest_segments_[begin] = span;
  hold(span.small ? kSmallHeap : kLargeHeap, span.size);
}

// A guest on pages may unmap part of what it mapped in one step, or several such steps at once.
void Ledger::remove_guest_segments(Address begin, Address end) {
  for (auto at = guest_segments_.lower_bound(end); at != guest_segments_.begin();) {
    Span span = std::prev(at)->second;
    if (span.address + span.size <= begin) return;
    guest_segments_.erase(span.address);
    let_go(span.small ? kSmallHeap : kLargeHeap, span.size);
    add_guest_segment(span, span.address, begin);
    add_guest_segment(span, end, span.address + span.size);
    at = guest_segments_.lower_bound(end);
  }
}

void Ledger::note_guest(const Event& event) {
  Span span{Span::kGuestBlock, event.address, event.size, event.requested,
            event.stream,      false,         false,      event.paged};
  switch (event.kind) {
    case Event::kAlloc:
      guest_blocks_[event.address] = span;
      count_allocated(event.size, event.requested);
      break;
    case Event::kFree:
      guest_blocks_.erase(event.address);
      count_freed(event.size);
      break;
    case Event::kReusable:
      count_reusable(event.size, event.requested);
      break;
    case Event::kMap:
      span.small = event.size <= 2 * kSmallBytes;
      add_guest_segment(span, event.address, event.address + event.size);
      break;
    case Event::kUnmap:
      remove_guest_segments(event.address, event.address + event.size);
      break;
    case Event::kUse:
    case Event::kOutOfMemory:
      break;
  }
  if (observer) observer->on(event);
}

void Ledger::visit_guests(Visitor& visitor) const {
  for (const auto& [address, span] : guest_segments_) visitor.on(span);
  for (const auto& [address, span] : guest_blocks_) visitor.on(span);
}

Stats Ledger::totals() const {
  Stats sum = stats;
  for (const BinStats& row : rows) {
    sum.counts.hits += row.hits;
    sum.counts.misses += row.misses;
  }
  return sum;
}

template <class Change>
void Ledger::each_gauge(Change change) {
  for (Gauges* gauges : {&stats.all, &stats.small, &stats.large}) {
#define X(name) change(gauges->name);
    BINPOOL_GAUGES(X)
#undef X
  }
  for (BinStats& row : rows) change(row.live_bytes);
}

void Ledger::reset_peaks() {
  each_gauge([](Gauge& gauge) { gauge.peak = gauge.now; });
}

void Ledger::reset_totals() {
  each_gauge([](Gauge& gauge) {
    gauge.added = 0;
    gauge.at_reset = gauge.now;
  });
  stats.counts = {};
  for (BinStats& row : rows) row.hits = row.misses = row.driver_calls = 0;
}

}  // namespace binpool
