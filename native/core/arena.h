// Best-fit placement with splitting and merging, whatever backs the addresses.
//
// Invariants: a chain's blocks tile it. Neighbours are never both vacant, nor both idle in one lane. Every
// idle block is in its lane's bins. A split or a merge keeps the lower Block, so a chain's first stays.
#pragma once

#include <array>
#include <map>

#include "policy.h"

namespace binpool {

class Arena : public Policy {
 public:
  using PageSizes = std::array<size_t, kHeapCount>;  // by heap; all 0 for segments

  // Requests above kSmallBytes and up to `medium_bytes` have a heap of their own.
  Arena(Books& books, size_t medium_bytes, PageSizes page_sizes)
      : books_(books), page_sizes_(page_sizes), medium_bytes_(medium_bytes) {}

  // arena.cpp
  Block* take(Lane& lane, size_t request) final;
  void put(Block* block) noexcept final;
  Block* take_at(Lane& lane, size_t request, Address address) final;

  // arena_search.cpp
  Block* reuse(Lane& lane, size_t request) final;
  Block* borrow(Lane& lane, size_t request) final;
  bool worth_waiting(size_t request) const final;
  void unite(const Lane* lane) final;
  bool worth_trimming() const override { return loose_bytes_ || prospect().loose_bytes; }

  unsigned row(size_t size) const final { return Ledger::doubling(size); }
  size_t row_bytes(unsigned row) const final { return size_t{1} << row; }
  std::string verify() const final;  // verify.cpp

 protected:
  // A place for a request: `first` and the blocks after it, all vacant or idle and free to use.
  struct Window {
    Block* first = nullptr;
    size_t vacant_bytes = 0;
  };

  // What idle and pending blocks would come to, were they all in one lane.
  struct Prospect {
    size_t loose_bytes = 0, longest = 0;
  };

  Heap heap_of(size_t size) const { return Heap((size > kSmallBytes) + (size > medium_bytes_)); }

  // Idle memory in one block, that could leave its address.
  struct Loose {
    Block* block;
    Stretch part;

    static bool longer(const Loose& a, const Loose& b) {
      return std::make_pair(a.part.size(), a.part.begin) > std::make_pair(b.part.size(), b.part.begin);
    }
  };

  size_t loose_bytes() const { return loose_bytes_; }
  // Lists the loose parts of the largest blocks, until they come to `enough` bytes.
  void list_loose(const Bins& bins, size_t enough, std::vector<Loose>& found) const;
  std::vector<Loose> all_loose() const;  // the longest first
  // The part of an idle run that could leave its address: its whole pages, or all of a whole segment.
  Stretch loose_part(const Block& first, const Block& last) const;

  // Cuts `block` after `size` bytes and returns the upper part, alike in all else but filed nowhere.
  Block* split(Block* block, size_t size);
  void absorb_next(Block* block);
  void file(Block* block);
  void unfile(Block* block);
  // Makes `block` idle, merges it with its lane's neighbours, files the result and returns it.
  Block* make_idle(Block* block);
  // Takes `stretch` out of the idle blocks from `first` on, as one block filed nowhere.
  Block* cut_out(Block* first, Stretch stretch);
  // The same, for `lane` to use. Only what is needed changes lane.
  Block* hand_over(Block* first, Address address, size_t size, Lane& lane);

  // From the lane's idle blocks and the common ones, looking at `probes` blocks of a bin at most.
  Block* gather(Lane& lane, Heap heap, size_t size, size_t probes = 64);
  // The window that needs the least new memory, around the largest blocks and the best-fitting vacancy.
  Window best_window(const Lane& lane, Heap heap, size_t size) const;
  // Moves other lanes' blocks that the fence has cleared to the common lane. Returns whether any moved.
  bool sweep(Heap heap, const Lane* except);
  Prospect prospect() const;  // walks every block
  size_t largest_idle() const;

  Books& books_;
  const PageSizes page_sizes_;
  Bins vacant_[kHeapCount];

 private:
  // The fence's progress at a heap's last sweep, and the lane that was left out of it.
  struct Swept {
    uint64_t cleared = UINT64_MAX;
    const Lane* except = nullptr;
  };

  Block* place(const Bins& bins, Heap heap, size_t size, size_t probes) const;
  Block* reuse_in(Lane& lane, Heap heap, size_t size);

  const size_t medium_bytes_;
  size_t loose_bytes_ = 0;  // in all lanes
  Swept swept_[kHeapCount];
  size_t taken_since_mark_ = 0;
};

}  // namespace binpool
