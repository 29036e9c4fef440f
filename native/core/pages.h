// Driver pages of one size: creating, mapping, exporting and releasing them. Knows nothing of blocks.
//
// A page is mapped, spare (held but at no address) or parked (at an address, but its mapping was never
// finished). Each step that fails leaves the page in one of these, so nothing is ever lost.
#pragma once

#include <unordered_map>

#include "policy.h"

namespace binpool {

class Pages {
 public:
  // Rounds `page_size` up to the driver's recommended granularity, which NCCL wants.
  Pages(Books& books, Heap heap, size_t page_size);

  size_t size() const { return size_; }
  size_t spare() const { return spare_.size(); }
  size_t spare_bytes() const { return (spare_.size() + parked_.size() + exported_.size()) * size_; }

  // Creates pages until `count` are spare. Returns false if the driver runs out first.
  bool stock(size_t count);
  // Releases spare pages until `count` are left, and every unmapped page that was exported.
  void shed(size_t count);
  // Makes parked pages spare, unless a capture is open.
  void unpark();

  // Puts spare pages behind [begin, end), all or none.
  void map(Address begin, Address end, void* stream);
  // Makes the page at `address` spare.
  void unmap(Address address, void* stream, const Drained&);

  void add_peer(int device);
  int export_page(Address address);
  bool has(Address address) const { return mapped_.count(address); }

 private:
  struct Page {
    cu::Handle handle;
    int descriptor;  // -1 unless exported. Another process may still map such a page, so it is never moved.
  };

  void allow(Address begin, Address end, const std::vector<int>& devices);
  void release(const Page& page);

  Books& books_;
  Heap heap_;
  size_t size_;
  cu::AllocationProp properties_{};
  std::unordered_map<Address, Page> mapped_, parked_;
  std::vector<Page> spare_;
  std::vector<Page> exported_;  // unmapped, and only to be released
};

}  // namespace binpool
