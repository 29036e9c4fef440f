// The arena on driver pages. With room it maps new pages; at the limit it moves idle ones.
#include <algorithm>

#include "arena.h"
#include "pages.h"

namespace binpool {
namespace {

constexpr size_t kMiB = 1 << 20;

// The driver charges by the page and a part-used page is waste, so pages keep in proportion to the card.
size_t large_page_size(const Books& books, size_t total) {
  if (books.options.page_size) return books.options.page_size;
  return std::clamp(std::min<size_t>(total, books.options.limit) / 384, 2 * kMiB, 24 * kMiB);
}

class PagedArena final : public Arena {
 public:
  PagedArena(Books& books, size_t total)
      : Arena(books),
        pages_{{books, kSmallHeap, 2 * kMiB}, {books, kLargeHeap, large_page_size(books, total)}},
        range_bytes_{total / 8, total * 2} {}

  Block* grow(Lane& lane, size_t request, bool sparing) override {
    Site site = choose_site(lane, request);
    Pages& pages = pages_[site.heap];
    if (site.missing_bytes(pages) > books_.room(sparing) || !pages.stock(site.pages)) return nullptr;
    return build(site, lane, request);
  }

  Block* reclaim(Lane& lane, size_t request, const Drained& drained) override {
    Site site = choose_site(lane, request);
    Pages &own = pages_[site.heap], &others = pages_[other(site.heap)];
    std::vector<IdlePage> movable = idle_pages(site.heap, site.begin, site.end);
    std::vector<IdlePage> releasable = idle_pages(other(site.heap), 0, 0);
    size_t obtainable = (movable.size() * own.size()) + (releasable.size() + others.spare()) * others.size();
    // A hopeless request leaves the cache as it is.
    if (site.missing_bytes(own) > books_.room(false, obtainable)) return nullptr;

    size_t room = books_.room(true);
    for (auto page = movable.begin(); page != movable.end() && site.missing_bytes(own) > room; ++page) {
      vacate(*page, drained);
      ++books_.ledger.stats.counts.pages_moved;
    }
    own.shed(site.pages);
    others.shed(0);
    room = books_.room(false);
    for (auto page = releasable.begin(); page != releasable.end() && site.missing_bytes(own) > room; ++page) {
      vacate(*page, drained);
      others.shed(0);
      room += others.size();
    }
    if (site.missing_bytes(own) > books_.under_limit() || !own.stock(site.pages)) return nullptr;
    return build(site, lane, request);
  }

  size_t available() const override {
    size_t returned = spare_bytes();
    for (Heap heap : kHeaps) returned += idle_pages(heap, 0, 0).size() * pages_[heap].size();
    size_t room = books_.room(false, returned);
    size_t small = room >= pages_[kSmallHeap].size() ? kSmallBytes : 0;
    return std::max({room - room % page_size(), small, longest_idle_run()});
  }

  void trim(const Drained& drained) override {
    for (Heap heap : kHeaps) {
      pages_[heap].unpark();
      for (const IdlePage& page : idle_pages(heap, 0, 0)) vacate(page, drained);
      pages_[heap].shed(0);
    }
    for (auto range = ranges_.begin(); range != ranges_.end();) {
      Block* block = range->second;
      if (block->state != Block::kVacant || block->after) {
        ++range;
        continue;
      }
      books_.count_call();
      CU_CHECK(cuMemAddressFree, block->address, block->size);
      vacant_[block->heap].erase(block->address);
      books_.blocks.drop(block);
      range = ranges_.erase(range);
    }
  }

  void add_peer(int device) override {
    for (Pages& pages : pages_) pages.add_peer(device);
  }

  const char* backing() const override { return "pages"; }
  size_t page_size() const override { return pages_[kLargeHeap].size(); }

  Extent extent(const Block& block) const override {
    Address begin = page_floor(block.heap, block.address);
    size_t page = pages_[block.heap].size();
    return {begin, round_up(block.end() - begin, page), page};
  }

  int export_page(Address page) override {
    return pages_[pages_[kSmallHeap].has(page) ? kSmallHeap : kLargeHeap].export_page(page);
  }

  void each_chain(const std::function<void(const Block*)>& visit) const override {
    for (const auto& [address, first] : ranges_) visit(first);
  }

  size_t spare_bytes() const override { return pages_[0].spare_bytes() + pages_[1].spare_bytes(); }

 private:
  // Whole pages around a window, and how many of them are vacant.
  struct Site {
    Heap heap;
    Address begin, end;
    size_t pages;

    size_t missing_bytes(const Pages& from) const { return less(pages, from.spare()) * from.size(); }
  };

  struct IdlePage {
    Block* run;  // the first block of its idle run
    Address address;
  };

  // Pages are counted from the start of their range: their size need not be a power of two.
  Address page_floor(Heap heap, Address address) const {
    Address base = std::prev(ranges_.upper_bound(address))->first;
    return address - (address - base) % pages_[heap].size();
  }

  Site choose_site(const Lane& lane, size_t request) {
    size_t size = round_up(request, kAlignment);
    Heap heap = heap_for(size);
    for (Pages& pages : pages_) pages.unpark();
    Window window = best_window(lane, heap, size);
    if (!window.first) window = {reserve(heap, size), size};
    size_t page = pages_[heap].size();
    Address begin = page_floor(heap, window.first->address);
    Address end = begin + round_up(window.first->address + size - begin, page);
    return {heap, begin, end, round_up(window.vacant_bytes, page) / page};
  }

  // A new address range, smaller than usual if addresses are rationed.
  Block* reserve(Heap heap, size_t least) {
    for (size_t wanted = range_bytes_[heap];; wanted /= 4) {
      size_t size = round_up(std::max(wanted, least), pages_[heap].size());
      Address address;
      books_.count_call();
      cu::Result result = driver.cuMemAddressReserve(&address, size, 0, 0, 0);
      if (result == cu::kOutOfMemory && wanted > least) continue;
      check(result, "cuMemAddressReserve");
      return ranges_[address] = vacant_[heap][address] =
                 books_.blocks.make(address, size, heap, Block::kVacant);
    }
  }

  // Maps the site's vacant pages from the spares, and takes the request from the result.
  Block* build(const Site& site, Lane& lane, size_t request) {
    auto& vacant = vacant_[site.heap];
    for (;;) {
      auto found = vacant.upper_bound(site.begin);
      if (found != vacant.begin() && std::prev(found)->second->end() > site.begin) --found;
      if (found == vacant.end() || found->first >= site.end) return reuse(lane, request);
      Block* block = found->second;
      Address begin = std::max(block->address, site.begin), end = std::min(block->end(), site.end);
      pages_[site.heap].map(begin, end, lane.handle);
      if (block->address < begin) {
        block = split(block, begin - block->address);
      } else {
        vacant.erase(found);
      }
      if (block->end() > end) vacant[end] = split(block, end - begin);
      block->lane = &lane;
      block->freed_at = 0;
      make_idle(block);
    }
  }

  // Wholly idle pages outside [keep_begin, keep_end), in the order to give them up: long runs first, which
  // leaves the fewest holes, and each from its top down, which keeps its first block valid.
  std::vector<IdlePage> idle_pages(Heap heap, Address keep_begin, Address keep_end) const {
    std::vector<IdleRun> runs = idle_runs(heap);
    std::sort(runs.begin(), runs.end(), longer);
    size_t size = pages_[heap].size();
    std::vector<IdlePage> found;
    for (const IdleRun& run : runs) {
      Address top = page_floor(heap, run.end - 1) + size;
      for (top -= top > run.end ? size : 0; top >= run.begin + size; top -= size) {
        if (top <= keep_begin || top > keep_end) found.push_back({run.first, top - size});
      }
    }
    return found;
  }

  void vacate(const IdlePage& page, const Drained& drained) {
    Heap heap = page.run->heap;
    pages_[heap].unmap(page.address, page.run->lane->handle, drained);
    Block* block = cut_out(page.run, page.address, page.address + pages_[heap].size());
    block->state = Block::kVacant;
    block->lane = nullptr;
    if (block->after && block->after->state == Block::kVacant) {
      vacant_[heap].erase(block->after->address);
      absorb_next(block);
    }
    Block* before = block->before;
    if (before && before->state == Block::kVacant) return absorb_next(before);
    vacant_[heap][block->address] = block;
    if (before && before->state == Block::kIdle) {  // it may be the frontier now
      unfile(before);
      file(before);
    }
  }

  Pages pages_[2];         // by heap
  size_t range_bytes_[2];  // by heap
  std::map<Address, Block*> ranges_;
};

}  // namespace

std::unique_ptr<Policy> make_paged_arena(Books& books) {
  return std::make_unique<PagedArena>(books, books.gpu.memory().total);
}

}  // namespace binpool
