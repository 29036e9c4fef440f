// Driver pages of one size: creating, mapping, moving, exporting and releasing them. Knows nothing of blocks.
//
// A page is at one address, or spare: held but at none. It may have old mappings too, which are `Retired`'s.
#pragma once

#include <unordered_map>

#include "page_probe.h"
#include "policy.h"

namespace binpool {

class Pages {
 public:
  Pages(Books& books, const PageKind& kind, size_t size) : books_(books), kind_(kind), size_(size) {}

  size_t size() const { return size_; }
  size_t spare() const { return spare_.size(); }
  size_t spare_bytes() const { return (spare_.size() + exported_.size()) * size_; }

  // Creates pages until `count` are spare. Returns false if the driver runs out first.
  bool stock(size_t count, Heap heap);
  // Releases every spare page. None may have an old mapping, or its memory would stay in use.
  void shed(const Drained&);

  // Another process may still map an exported page, so that is never moved.
  bool movable(Address address) const { return kind_.maps_twice && mapped_.at(address).descriptor < 0; }

  // Puts the pages of `moved`, then spare ones, behind `holes`. If this throws, every page is where it was,
  // and the first `mapped` bytes of the holes have mappings that must be retired.
  void map(const std::vector<Stretch>& holes, const std::vector<Stretch>& moved, Heap heap, size_t& mapped);
  // Makes the pages of `stretch` spare. Their mappings must be retired.
  void withdraw(Stretch stretch, const Drained&);

  void add_peer(int device);
  int export_page(Address address);
  bool has(Address address) const { return mapped_.count(address); }

 private:
  struct Page {
    cu::Handle handle;
    int descriptor;  // -1 unless exported
    Heap heap;       // in whose statistics it is counted
  };

  template <class Visit>
  void each_page(const std::vector<Stretch>& stretches, Visit visit) const;
  void allow(Stretch stretch, const std::vector<int>& devices);

  Books& books_;
  const PageKind kind_;
  const size_t size_;
  std::unordered_map<Address, Page> mapped_;
  std::deque<Page> spare_;
  std::deque<Page> exported_;  // at no address, and only to be released
};

}  // namespace binpool
