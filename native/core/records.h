// Zeroed host memory for the allocator's own records.
//
// They are reached at random, so with many blocks the time goes in misses of the TLB. Large arrays therefore
// ask for huge pages.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace binpool {

constexpr size_t kHugePage = 2 << 20;

struct FreeRecords {
  void operator()(void* memory) const { std::free(memory); }
};

template <class Record>
using Records = std::unique_ptr<Record[], FreeRecords>;

// `count` and the record's size are powers of two.
template <class Record>
Records<Record> make_records(size_t count) {
  size_t bytes = count * sizeof(Record);
  void* memory = std::aligned_alloc(bytes >= kHugePage ? kHugePage : 64, bytes);
  if (!memory) throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);  // only advice
  std::uninitialized_value_construct_n(static_cast<Record*>(memory), count);
  return Records<Record>(static_cast<Record*>(memory));
}

}  // namespace binpool
