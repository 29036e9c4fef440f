// Live blocks by address: open addressing with linear probing, at most a quarter full.
//
// The newest block waits outside until the next insert, and meanwhile its slot is fetched from memory.
#pragma once

#include <utility>

#include "block.h"

namespace binpool {

class Table {
 public:
  size_t size() const { return count_ + bool(newest_.block); }

  Block* find(Address address) const {
    return address == newest_.address ? newest_.block : slots_[seek(address)].block;
  }

  // Makes sure that the next insert cannot fail.
  void reserve() {
    if (count_ * 4 > mask_) enlarge();
  }

  void insert(Block* block) {
    __builtin_prefetch(&slots_[home(block->address)], 1);
    if (newest_.block) slots_[seek(newest_.address)] = newest_, ++count_;
    newest_ = {block->address, block};
  }

  Block* remove(Address address) {
    if (address == newest_.address) return std::exchange(newest_, {}).block;
    size_t hole = seek(address);
    Block* block = slots_[hole].block;
    if (!block) return nullptr;
    --count_;
    // Close the hole, so that no search stops short at it.
    for (size_t i = (hole + 1) & mask_; slots_[i].address; i = (i + 1) & mask_) {
      if (((i - home(slots_[i].address)) & mask_) >= ((i - hole) & mask_)) {
        slots_[hole] = slots_[i];
        hole = i;
      }
    }
    slots_[hole] = {};
    return block;
  }

  template <class Visit>
  void each(Visit visit) const {
    if (newest_.block) visit(newest_.block);
    for (size_t i = 0; i <= mask_; ++i) {
      if (slots_[i].block) visit(slots_[i].block);
    }
  }

 private:
  struct Slot {
    Address address;
    Block* block;
  };

  size_t home(Address address) const {
    uint64_t mixed = (address / kAlignment) * 0x9E3779B97F4A7C15u;
    return (mixed >> 32) & mask_;
  }

  size_t seek(Address address) const {
    size_t i = home(address);
    while (slots_[i].address != address && slots_[i].address) i = (i + 1) & mask_;
    return i;
  }

  __attribute__((noinline)) void enlarge() {
    size_t count = mask_ + 1;
    Records<Slot> old = std::exchange(slots_, make_records<Slot>(2 * count));
    mask_ = 2 * count - 1;
    for (size_t i = 0; i < count; ++i) {
      if (old[i].block) slots_[seek(old[i].address)] = old[i];
    }
  }

  Slot newest_{};
  size_t count_ = 0, mask_ = 1023;
  Records<Slot> slots_ = make_records<Slot>(mask_ + 1);
};

}  // namespace binpool
