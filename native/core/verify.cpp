// Recounts a device's blocks and compares the result with its tables and counters. For tests.
#include <unordered_set>

#include "device.h"

namespace binpool {

#define REQUIRE(condition) \
  if (!(condition) && broken.empty()) broken = #condition

std::string DeviceAllocator::verify() {
  Guard guard(lock_);
  std::string broken;
  if (!policy_) return broken;
  bool arena = books_.options.policy == Options::kArena;
  int64_t bytes[4] = {}, count[4] = {};  // by Block::State
  std::unordered_map<const Lane*, size_t> lane_blocks;
  std::unordered_set<const Block*> idle;
  Address last_end = 0;

  policy_->each_chain([&](const Block* block) {
    REQUIRE(!block->before && block->address >= last_end);
    for (; block; block = block->after) {
      bytes[block->state] += block->size;
      ++count[block->state];
      last_end = block->end();
      REQUIRE(block->size > 0);
      REQUIRE(!arena || (block->address % kAlignment == 0 && block->size % kAlignment == 0));
      REQUIRE((block->state == Block::kLive) == (live_.find(block->address) == block));
      REQUIRE(block->state != Block::kLive || block->requested <= block->size);
      REQUIRE(block->state != Block::kPending || block->waits > 0);
      if (arena && block->state == Block::kIdle) {
        idle.insert(block);
      } else if (block->state != Block::kVacant) {
        ++lane_blocks[block->lane];
      }
      const Block* after = block->after;
      if (!after) continue;
      REQUIRE(after->before == block && after->address == block->end() && after->heap == block->heap);
      REQUIRE(block->state != Block::kVacant || after->state != Block::kVacant);
      REQUIRE(block->state != Block::kIdle || after->state != Block::kIdle || block->lane != after->lane);
    }
  });

  books_.lanes.each([&](const Lane& lane) {
    REQUIRE(lane.blocks == lane_blocks[&lane]);
    lane_blocks.erase(&lane);
    for (Heap heap : kHeaps) {
      lane.bins[heap].each([&](const Block* block) {
        REQUIRE(idle.erase(block) && block->lane == &lane && block->heap == heap);
        REQUIRE(block->bin == Bins::kFrontier || block->bin == Bins::index(block->size));
      });
    }
  });
  REQUIRE(idle.empty() && lane_blocks.empty());

  struct Guests final : Visitor {
    void on(const Span&) override { any = true; }
    bool any = false;
  } guests;
  books_.ledger.visit_guests(guests);
  REQUIRE(int64_t(live_.size()) == count[Block::kLive]);
  if (guests.any) return broken;  // the counters cover them too

  const Stats& stats = books_.ledger.stats;
  REQUIRE(stats.all.live_bytes.now == bytes[Block::kLive] &&
          stats.all.live_blocks.now == count[Block::kLive]);
  REQUIRE(stats.pending_bytes() == bytes[Block::kPending]);
  REQUIRE(stats.idle_bytes() == bytes[Block::kIdle] + int64_t(policy_->spare_bytes()));
#define X(name) REQUIRE(stats.all.name.now == stats.small.name.now + stats.large.name.now);
  BINPOOL_GAUGES(X)
#undef X
  return broken;
}

size_t DeviceAllocator::host_records() {
  Guard guard(lock_);
  return books_.blocks.capacity() + books_.lanes.size();
}

}  // namespace binpool
