// Best-fit placement with splitting and merging, whatever backs the addresses.
//
// Invariants: a chain's blocks tile it. Neighbours are never both vacant, nor both idle in one lane. Every
// idle block is in its lane's bins. A split or a merge keeps the lower Block, so a chain's first stays.
#pragma once

#include <map>

#include "policy.h"

namespace binpool {

class Arena : public Policy {
 public:
  explicit Arena(Books& books) : books_(books) {}

  Block* take(Lane& lane, size_t request) final;
  void put(Block* block) noexcept final;

  Block* reuse(Lane& lane, size_t request) final { return gather(lane, heap_for(request), request); }
  Block* borrow(Lane& lane, size_t request) final { return gather(lane, other(heap_for(request)), request); }
  bool others_have_idle(const Lane& lane, size_t request) const final;

  unsigned row(size_t size) const final { return 64 - __builtin_clzll(size - 1); }
  size_t row_bytes(unsigned row) const final { return size_t{1} << row; }

 protected:
  // A place for a request: `first` and the blocks after it, all vacant or idle and free to use.
  struct Window {
    Block* first = nullptr;
    size_t vacant_bytes = 0;
  };

  // Adjacent idle blocks of any lanes, with none before or after.
  struct IdleRun {
    Block* first;
    Address begin, end;
  };

  static bool longer(const IdleRun& a, const IdleRun& b) {
    return std::make_pair(a.end - a.begin, a.begin) > std::make_pair(b.end - b.begin, b.begin);
  }

  // The window that needs the least new memory, among those that are not just one of the lane's own blocks.
  Window best_window(const Lane& lane, Heap heap, size_t size) const;
  std::vector<IdleRun> idle_runs(Heap heap) const;
  size_t longest_idle_run() const;

  // Cuts `block` after `size` bytes and returns the upper part, alike in all else but filed nowhere.
  Block* split(Block* block, size_t size);
  void absorb_next(Block* block);
  void file(Block* block);
  void unfile(Block* block) { block->lane->bins[block->heap].remove(block); }
  // Makes `block` idle, merges it with its lane's neighbours and files it.
  void make_idle(Block* block);
  // Takes [begin, end) out of the idle blocks from `first` on, as one block filed nowhere.
  Block* cut_out(Block* first, Address begin, Address end);

  Books& books_;
  std::map<Address, Block*> vacant_[2];  // by heap

 private:
  Block* gather(Lane& lane, Heap heap, size_t request);
};

}  // namespace binpool
