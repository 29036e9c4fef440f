#include "arena.h"

#include <tuple>

namespace binpool {
namespace {

// How many blocks of a bin the fast path compares, by heap. Placing large blocks well saves gigabytes.
constexpr size_t kProbes[] = {2, 16};
constexpr size_t kLowProbes = 64;

bool is_idle(const Block* block) { return block && block->state == Block::kIdle; }

}  // namespace

Block* Arena::split(Block* block, size_t size) {
  Block* upper = books_.blocks.make();
  *upper = *block;
  upper->address += size;
  upper->size -= size;
  upper->before = block;
  if (upper->after) upper->after->before = upper;
  block->after = upper;
  block->size = size;
  return upper;
}

void Arena::absorb_next(Block* block) {
  Block* upper = block->after;
  block->size += upper->size;
  block->after = upper->after;
  if (block->after) block->after->before = block;
  books_.blocks.drop(upper);
}

void Arena::file(Block* block) {
  const Block* after = block->after;
  bool frontier = after && after->state == Block::kVacant && !after->after;
  block->lane->bins[block->heap].insert(block, frontier ? Bins::kFrontier : Bins::index(block->size));
}

void Arena::make_idle(Block* block) {
  uint64_t freed_at = block->freed_at;
  block->state = Block::kIdle;
  if (Block* after = block->after; is_idle(after) && after->lane == block->lane) {
    freed_at = std::max<uint64_t>(freed_at, after->freed_at);
    unfile(after);
    absorb_next(block);
  }
  if (Block* before = block->before; is_idle(before) && before->lane == block->lane) {
    freed_at = std::max<uint64_t>(freed_at, before->freed_at);
    unfile(before);
    absorb_next(block = before);
  }
  block->freed_at = freed_at;
  file(block);
}

__attribute__((flatten)) Block* Arena::take(Lane& lane, size_t request) {
  size_t size = round_up(request, kAlignment);
  Heap heap = heap_for(size);
  Block* block = lane.bins[heap].find(size, kProbes[heap]);
  if (!block) return nullptr;
  // A block that would fill under half of its best fit goes as low as it can instead. If it lives long, it
  // then splits no stretch that a later, larger request needs whole.
  if (heap == kLargeHeap && block->size > 2 * size) block = lane.bins[heap].lowest_from(block, kLowProbes);
  Block* rest = block->size > size ? split(block, size) : nullptr;
  lane.bins[heap].remove(block);
  if (rest) file(rest);
  return block;
}

__attribute__((flatten)) void Arena::put(Block* block) noexcept {
  block->freed_at = books_.fence.epoch();
  make_idle(block);
}

bool Arena::others_have_idle(const Lane& lane, size_t request) const {
  bool found = false;
  books_.lanes.each(
      [&](const Lane& each) { found |= &each != &lane && !each.bins[heap_for(request)].empty(); });
  return found;
}

Block* Arena::gather(Lane& lane, Heap heap, size_t request) {
  size_t size = round_up(request, kAlignment);
  Block* first = lane.bins[heap].find(size, SIZE_MAX);
  if (!first) {
    Window window = best_window(lane, heap, size);
    if (!window.first || window.vacant_bytes) return nullptr;
    first = window.first;
  }
  // Only what is needed changes lane: the rest may be all that its own stream has.
  Block* block = cut_out(first, first->address, first->address + size);
  block->lane = &lane;
  return block;
}

Block* Arena::cut_out(Block* first, Address begin, Address end) {
  Block* block = first;
  while (block->end() <= begin) block = block->after;
  unfile(block);
  if (block->address < begin) {
    Block* lower = block;
    block = split(lower, begin - lower->address);
    file(lower);
  }
  if (block->end() > end) file(split(block, end - begin));
  while (block->end() < end) {
    Block* next = block->after;
    unfile(next);
    if (next->end() > end) file(split(next, end - next->address));
    absorb_next(block);
  }
  return block;
}

Arena::Window Arena::best_window(const Lane& lane, Heap heap, size_t size) const {
  auto is_own = [&](const Block* block) { return is_idle(block) && block->lane == &lane; };
  auto usable = [&](const Block* block) {
    return block && (block->state == Block::kVacant || is_own(block) ||
                     (is_idle(block) && books_.fence.cleared(*block)));
  };
  auto vacancy = [](const Block* block) { return block->state == Block::kVacant ? block->size : 0; };

  Window best;
  std::tuple<size_t, size_t, Address> best_rank;
  // Every run of usable blocks that matters holds a vacant or another lane's block. Its first such leads.
  auto search_run = [&](Block* leader) {
    Block* first = is_own(leader->before) ? leader->before : leader;
    if (!usable(leader) || usable(first->before)) return;
    const Block* last = first;
    while (usable(last->after)) last = last->after;
    Address run_end = last->end();
    size_t run_bytes = run_end - first->address;
    size_t vacant_before_last = 0;
    for (last = first; first && first->address + size <= run_end; first = first->after) {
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
  for (const auto& [address, block] : vacant_[heap]) search_run(block);
  books_.lanes.each([&](const Lane& each) {
    if (&each != &lane) each.bins[heap].each(search_run);
  });
  return best;
}

size_t Arena::longest_idle_run() const {
  size_t longest = 0;
  for (Heap heap : kHeaps) {
    for (const IdleRun& run : idle_runs(heap)) longest = std::max(longest, run.end - run.begin);
  }
  return books_.options.cross_stream_reuse ? longest : 0;
}

std::vector<Arena::IdleRun> Arena::idle_runs(Heap heap) const {
  std::vector<IdleRun> runs;
  books_.lanes.each([&](const Lane& lane) {
    lane.bins[heap].each([&](Block* first) {
      if (is_idle(first->before)) return;
      const Block* last = first;
      while (is_idle(last->after)) last = last->after;
      runs.push_back({first, first->address, last->end()});
    });
  });
  return runs;
}

}  // namespace binpool
