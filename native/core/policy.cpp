#include "policy.h"

namespace binpool {

size_t Books::room(bool sparing, size_t returned) const {
  auto [free, total] = gpu.memory();
  size_t headroom = sparing ? std::min(total / 128, size_t{256} << 20) : 0;
  return std::min(less(free + returned, headroom), less(limit, held() - returned));
}

Block* Books::take_segment(size_t size, Heap heap, Lane& lane) {
  if (size > under_limit()) return nullptr;
  Address address;
  count_call();
  if (!CU_GRANTED(cuMemAlloc, &address, size)) return nullptr;
  ledger.hold(heap, size);
  ledger.tell(Event::kMap, address, size, lane.handle, false);
  Block* block = blocks.make(address, size, heap, Block::kIdle);
  block->lane = &lane;
  return block;
}

void Books::release_segment(Address address, size_t size, Heap heap, void* stream) {
  ledger.tell(Event::kUnmap, address, size, stream, false);
  count_call();
  if (cu::Result result = driver.cuMemFree(address)) {
    ledger.tell(Event::kMap, address, size, stream, false);
    check(result, "cuMemFree");
  }
  ledger.let_go(heap, size);
}

Drained::Drained(Books& books, const std::vector<int>& also) {
  std::set<int> devices = books.peers;
  devices.insert(books.gpu.index());
  devices.insert(also.begin(), also.end());
  for (int device : devices) {
    if (!quiet_.emplace_back(Gpu::at(device))) return;
  }
  for (int device : devices) {
    Gpu::Scope scope(Gpu::at(device));
    check(driver.cuCtxSynchronize(), "cuCtxSynchronize");
  }
  ++books.ledger.stats.counts.synchronizations;
  books.fence.synchronized();
  drained_ = true;
}

int Policy::export_page(Address) { throw Failure(Status::kInvalid, "this memory is not made of pages"); }

}  // namespace binpool
