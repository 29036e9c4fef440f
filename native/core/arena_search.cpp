// Where the arena looks when a stream's own blocks do not fit.
//
// A search looks at a bounded number of blocks. What makes that enough is the sweep: blocks that the fence
// has cleared move to the common lane, and merge there. A sweep visits a block at most twice for each free.
#include <tuple>

#include "arena.h"

namespace binpool {
namespace {

constexpr size_t kLeaders = 8;        // the largest blocks of a set of bins, around which windows are tried
constexpr size_t kMarksPerTurn = 16;  // events recorded ahead of need, while all that is held changes stream

}  // namespace

Block* Arena::reuse(Lane& lane, size_t request) {
  size_t size = round_up(request, kAlignment);
  Block* block = reuse_in(lane, heap_of(size), size);
  return block || !books_.cycle.admits(size) ? block : reuse_in(lane, kCoarseHeap, size);
}

Block* Arena::reuse_in(Lane& lane, Heap heap, size_t size) {
  Block* block = gather(lane, heap, size);
  if (!books_.options.cross_stream_reuse || !books_.lanes.others_own(heap, lane)) return block;
  // An event takes time. So one is also recorded now and then while common memory lasts, to be finished when
  // that runs out. A stream keeps its blocks until then.
  taken_since_mark_ += size;
  if (!block && sweep(heap, &lane)) block = gather(lane, heap, size);
  if (block && taken_since_mark_ < books_.held() / kMarksPerTurn) return block;
  taken_since_mark_ = 0;
  books_.advance_fence(lane);
  return block || !sweep(heap, &lane) ? block : gather(lane, heap, size);
}

Block* Arena::borrow(Lane& lane, size_t request) {
  size_t size = round_up(request, kAlignment);
  Block* block = gather(lane, heap_of(size), size, SIZE_MAX);
  for (Heap heap : kHeaps) {
    if (!block && heap != heap_of(size)) block = gather(lane, heap, size, SIZE_MAX);
  }
  return block;
}

Block* Arena::gather(Lane& lane, Heap heap, size_t size, size_t probes) {
  const Bins *own = lane.bins[heap].get(), &common = *books_.lanes.common.bins[heap];
  Block* first = own ? place(*own, heap, size, probes) : nullptr;
  if (!first) first = place(common, heap, size, probes);
  if (!first && own && !common.empty()) {
    Window window = best_window(lane, heap, size);
    if (!window.vacant_bytes) first = window.first;
  }
  return first ? hand_over(first, first->address, size, lane) : nullptr;
}

Arena::Window Arena::best_window(const Lane& lane, Heap heap, size_t size) const {
  const Lane& common = books_.lanes.common;
  auto usable = [&](const Block* block) {
    if (!block || block->state != Block::kIdle) return block && block->state == Block::kVacant;
    return block->lane == &lane || block->lane == &common;
  };
  auto vacancy = [](const Block* block) { return block->state == Block::kVacant ? block->size : 0; };

  Window best;
  std::tuple<size_t, size_t, Address> best_rank;
  // Tries each window that starts at a block and reaches `leader`.
  auto search_around = [&](Block* leader) {
    Block* first = leader;
    while (usable(first->before) && leader->address - first->address < size) first = first->before;
    const Block* last = leader;
    while (usable(last->after) && last->end() - leader->address < size) last = last->after;
    Address run_end = last->end();
    size_t run_bytes = run_end - first->address;
    size_t vacant_before_last = 0;
    for (last = first; first != leader->after && first->address + size <= run_end; first = first->after) {
      Address end = first->address + size;
      for (; last->end() < end; last = last->after) vacant_before_last += vacancy(last);
      size_t vacant = vacant_before_last + (vacancy(last) ? end - last->address : 0);
      auto rank = std::make_tuple(vacant, run_bytes, first->address);
      if (!best.first || rank < best_rank) best = {first, vacant}, best_rank = rank;
      if (last == first) {
        last = first->after;
      } else {
        vacant_before_last -= vacancy(first);
      }
    }
  };
  if (lane.bins[heap]) lane.bins[heap]->largest(kLeaders, search_around);
  common.bins[heap]->largest(kLeaders, search_around);
  vacant_[heap].largest(kLeaders, search_around);
  if (Block* fitting = vacant_[heap].find(size, kLeaders)) search_around(fitting);
  return best;
}

bool Arena::sweep(Heap heap, const Lane* except) {
  Lanes& lanes = books_.lanes;
  std::vector<Block*> cleared;
  auto collect = [&](const Lane* lane) {
    if (lane == except) return;
    lane->bins[heap]->each([&](Block* block) {
      if (books_.fence.cleared(*block)) cleared.push_back(block);
    });
  };
  Swept& swept = swept_[heap];
  if (swept.cleared != books_.fence.last_cleared()) {
    for (const Lane* lane : lanes.owners(heap)) collect(lane);
    swept = {books_.fence.last_cleared(), except && except->bins[heap] ? except : nullptr};
  } else if (swept.except && swept.except != except) {
    collect(std::exchange(swept.except, nullptr));
  } else {
    return false;
  }
  for (Block* block : cleared) {
    unfile(block);
    block->lane = &lanes.common;
    make_idle(block);
  }
  lanes.drop_empty_bins(heap);
  if (swept.except && !swept.except->bins[heap]) swept.except = nullptr;  // the lane may go now
  return !cleared.empty();
}

// A heap that one stream has to itself stays that stream's, and on the fast path.
void Arena::unite(const Lane* lane) {
  for (Heap heap : kHeaps) {
    const std::vector<Lane*>& owners = books_.lanes.owners(heap);
    bool alone =
        owners.size() == 1 && (!lane || owners[0] == lane) && books_.lanes.common.bins[heap]->empty();
    if (!alone) sweep(heap, nullptr);
  }
}

bool Arena::worth_waiting(size_t request) const {
  size_t size = round_up(request, kAlignment), page = page_sizes_[heap_of(size)];
  size_t unused = books_.ledger.unused_bytes();
  auto fits = [&](size_t loose) {
    return loose && round_up(size, page ? page : kGranularity) <= books_.room(false, loose);
  };
  if (size > unused && !fits(unused)) return false;
  if (fits(spare_bytes() + loose_bytes_)) return true;
  Prospect later = prospect();
  return size <= later.longest || fits(spare_bytes() + later.loose_bytes);
}

Arena::Prospect Arena::prospect() const {
  auto unused = [](const Block* block) {
    return block && block->has_memory() && block->state != Block::kLive;
  };
  Prospect found;
  each_chain([&](const Block* block) {
    for (; block; block = block->after) {
      if (!unused(block)) continue;
      const Block* first = block;
      while (unused(block->after)) block = block->after;
      found.loose_bytes += loose_part(*first, *block).size();
      found.longest = std::max(found.longest, block->end() - first->address);
    }
  });
  return found;
}

void Arena::list_loose(const Bins& bins, size_t enough, std::vector<Loose>& found) const {
  size_t left = std::min(enough, bins.loose_bytes);
  bins.from_largest([&](Block* block) {
    Stretch part = loose_part(*block, *block);
    if (part.size()) found.push_back({block, part});
    return left = less(left, part.size());
  });
}

std::vector<Arena::Loose> Arena::all_loose() const {
  std::vector<Loose> found;
  for (Heap heap : kHeaps) {
    list_loose(*books_.lanes.common.bins[heap], SIZE_MAX, found);
    for (const Lane* lane : books_.lanes.owners(heap)) list_loose(*lane->bins[heap], SIZE_MAX, found);
  }
  std::sort(found.begin(), found.end(), Loose::longer);
  return found;
}

size_t Arena::largest_idle() const {
  size_t largest = 0;
  auto measure = [&](const Block* block) { largest = std::max(largest, block->size); };
  for (Heap heap : kHeaps) {
    books_.lanes.common.bins[heap]->largest(kLeaders, measure);
    const std::vector<Lane*>& owners = books_.lanes.owners(heap);
    for (size_t i = 0; i < std::min(owners.size(), kLeaders); ++i) {
      owners[i]->bins[heap]->largest(kLeaders, measure);
    }
  }
  return largest;
}

}  // namespace binpool
