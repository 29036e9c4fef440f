#include "pages.h"

#include <fcntl.h>
#include <unistd.h>

namespace binpool {

Pages::Pages(Books& books, Heap heap, size_t page_size) : books_(books), heap_(heap) {
  properties_.type = cu::kPinned;
  properties_.location = {cu::kOnDevice, books.gpu.index()};
  properties_.handle_types = books.gpu.has(cu::kAttributeFileDescriptors) ? cu::kFileDescriptor : 0;
  properties_.rdma_capable = books.gpu.has(cu::kAttributeRdma);
  size_t granularity;
  CU_CHECK(cuMemGetAllocationGranularity, &granularity, &properties_, cu::kRecommended);
  size_ = round_up(page_size, granularity);
}

bool Pages::stock(size_t count) {
  spare_.reserve(count);
  while (spare_.size() < count) {
    cu::Handle handle;
    books_.count_call();
    if (!CU_GRANTED(cuMemCreate, &handle, size_, &properties_, 0)) return false;
    spare_.push_back({handle, -1});
    books_.ledger.hold(heap_, size_);
  }
  return true;
}

void Pages::release(const Page& page) {
  books_.count_call();
  CU_CHECK(cuMemRelease, page.handle);
  if (page.descriptor >= 0) close(page.descriptor);
  books_.ledger.let_go(heap_, size_);
}

void Pages::shed(size_t count) {
  for (; !exported_.empty(); exported_.pop_back()) release(exported_.back());
  for (; spare_.size() > count; spare_.pop_back()) release(spare_.back());
}

// No work can have touched a parked page at its address, so there is nothing to wait for.
void Pages::unpark() {
  if (parked_.empty()) return;
  Gpu::Quiet quiet(books_.gpu);
  for (; quiet && !parked_.empty(); parked_.erase(parked_.begin())) {
    books_.count_call();
    CU_CHECK(cuMemUnmap, parked_.begin()->first, size_);
    spare_.push_back(parked_.begin()->second);
  }
}

void Pages::map(Address begin, Address end, void* stream) {
  for (Address address = begin; address < end; address += size_) {
    if (parked_.count(address)) continue;
    books_.count_call();
    CU_CHECK(cuMemMap, address, size_, 0, spare_.back().handle, 0);
    parked_.emplace(address, spare_.back());
    spare_.pop_back();
  }
  std::vector<int> devices{books_.gpu.index()};
  devices.insert(devices.end(), books_.peers.begin(), books_.peers.end());
  allow(begin, end, devices);
  for (Address address = begin; address < end; address += size_) {
    mapped_.insert(parked_.extract(address));
    books_.ledger.tell(Event::kMap, address, size_, stream, true);
  }
}

void Pages::unmap(Address address, void* stream, const Drained&) {
  books_.ledger.tell(Event::kUnmap, address, size_, stream, true);
  books_.count_call();
  if (cu::Result result = driver.cuMemUnmap(address, size_)) {
    books_.ledger.tell(Event::kMap, address, size_, stream, true);
    check(result, "cuMemUnmap");
  }
  Page page = mapped_.extract(address).mapped();
  (page.descriptor < 0 ? spare_ : exported_).push_back(page);
}

void Pages::allow(Address begin, Address end, const std::vector<int>& devices) {
  std::vector<cu::AccessDesc> access;
  for (int device : devices) access.push_back({{cu::kOnDevice, device}, cu::kReadWrite});
  books_.count_call();
  CU_CHECK(cuMemSetAccess, begin, end - begin, access.data(), access.size());
}

void Pages::add_peer(int device) {
  for (const auto& [address, page] : mapped_) allow(address, address + size_, {device});
}

int Pages::export_page(Address address) {
  if (!properties_.handle_types) throw Failure(Status::kInvalid, "this device cannot export pages");
  Page& page = mapped_.at(address);
  if (page.descriptor < 0) {
    int descriptor;
    books_.count_call();
    CU_CHECK(cuMemExportToShareableHandle, &descriptor, page.handle, cu::kFileDescriptor, 0);
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);  // or a child process would keep the memory from the driver
    page.descriptor = descriptor;
  }
  return page.descriptor;
}

}  // namespace binpool
