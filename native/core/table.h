// Live blocks by address: open addressing with linear probing, at most a quarter full.
#pragma once

#include <vector>

#include "block.h"

namespace binpool {

class Table {
 public:
  size_t size() const { return count_; }

  Block* find(Address address) const { return slots_[seek(address)].block; }

  // Makes sure that the next insert cannot fail.
  void reserve() {
    if (count_ * 4 > mask_) enlarge();
  }

  void insert(Block* block) {
    slots_[seek(block->address)] = {block->address, block};
    ++count_;
  }

  Block* remove(Address address) {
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
    for (const Slot& slot : slots_) {
      if (slot.block) visit(slot.block);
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
    std::vector<Slot> old(slots_.size() * 2);
    old.swap(slots_);
    mask_ = slots_.size() - 1;
    for (const Slot& slot : old) {
      if (slot.block) slots_[seek(slot.address)] = slot;
    }
  }

  size_t count_ = 0, mask_ = 1023;
  std::vector<Slot> slots_ = std::vector<Slot>(1024);
};

}  // namespace binpool
