#include "pages.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <unistd.h>

namespace binpool {
namespace {

// Each shared page keeps a file open. Returns the limit, which is the hard one afterwards.
rlim_t raise_file_limit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  rlimit raised{files.rlim_max, files.rlim_max};
  return files.rlim_cur == files.rlim_max || setrlimit(RLIMIT_NOFILE, &raised) ? files.rlim_cur
                                                                               : files.rlim_max;
}

bool files_run_out() {
  int files[4];  // the driver needs a few of its own
  for (int& file : files) file = open("/dev/null", O_RDONLY | O_CLOEXEC);
  bool run_out = files[3] < 0 && errno == EMFILE;
  for (int file : files) {
    if (file >= 0) close(file);
  }
  return run_out;
}

// Keeps the file from child processes, which would keep the memory from the driver, and leaves the low
// numbers to the program, since select() takes no others.
int set_aside(int file) {
  int high = fcntl(file, F_DUPFD_CLOEXEC, FD_SETSIZE);
  if (high < 0) return fcntl(file, F_SETFD, FD_CLOEXEC), file;
  close(file);
  return high;
}

}  // namespace

template <class Visit>
void Pages::each_page(const std::vector<Stretch>& stretches, Visit visit) const {
  for (auto [begin, end] : stretches) {
    for (Address address = begin; address < end; address += size_) visit(address);
  }
}

bool Pages::stock(size_t count, Heap heap) {
  while (spare_.size() < count) {
    cu::Handle handle;
    books_.count_call();
    if (!CU_GRANTED(cuMemCreate, &handle, size_, &kind_.properties, 0)) return false;
    spare_.push_back({handle, -1, heap});
    books_.ledger.hold(heap, size_);
  }
  return true;
}

void Pages::shed(const Drained&) {
  for (std::deque<Page>* pages : {&exported_, &spare_}) {
    for (; !pages->empty(); pages->pop_front()) {
      const Page& page = pages->front();
      books_.count_call();
      CU_CHECK(cuMemRelease, page.handle);
      if (page.descriptor >= 0) close(page.descriptor);
      books_.ledger.let_go(page.heap, size_);
    }
  }
}

void Pages::map(const std::vector<Stretch>& holes, const std::vector<Stretch>& moved, Heap heap,
                size_t& mapped) {
  std::vector<Page> pages;
  each_page(moved, [&](Address address) { pages.push_back(mapped_.at(address)); });
  size_t moved_pages = pages.size();
  each_page(holes, [&](Address address) {
    if (mapped / size_ == pages.size()) pages.push_back(spare_.at(pages.size() - moved_pages));
    books_.count_call();
    CU_CHECK(cuMemMap, address, size_, 0, pages[mapped / size_].handle, 0);
    mapped += size_;
  });
  std::vector<int> devices{books_.gpu.index()};
  devices.insert(devices.end(), books_.peers.begin(), books_.peers.end());
  for (Stretch hole : holes) allow(hole, devices);

  each_page(moved, [&](Address address) { mapped_.erase(address); });
  spare_.erase(spare_.begin(), spare_.begin() + (pages.size() - moved_pages));
  auto page = pages.begin();
  each_page(holes, [&](Address address) {
    books_.ledger.transfer(std::exchange(page->heap, heap), heap, size_);
    mapped_.emplace(address, *page++);
  });
}

void Pages::withdraw(Stretch stretch, const Drained&) {
  each_page({stretch}, [&](Address address) {
    Page page = mapped_.extract(address).mapped();
    (page.descriptor < 0 ? spare_ : exported_).push_back(page);
  });
}

void Pages::allow(Stretch stretch, const std::vector<int>& devices) {
  std::vector<cu::AccessDesc> access;
  for (int device : devices) access.push_back({{cu::kOnDevice, device}, cu::kReadWrite});
  books_.count_call();
  CU_CHECK(cuMemSetAccess, stretch.begin, stretch.size(), access.data(), access.size());
}

void Pages::add_peer(int device) {
  for (const auto& [address, page] : mapped_) allow({address, address + size_}, {device});
}

int Pages::export_page(Address address) {
  if (!kind_.properties.handle_types) throw Failure(Status::kInvalid, "this device cannot export pages");
  Page& page = mapped_.at(address);
  if (page.descriptor >= 0) return page.descriptor;
  rlim_t limit = raise_file_limit();
  int file;
  books_.count_call();
  cu::Result result = driver.cuMemExportToShareableHandle(&file, page.handle, cu::kFileDescriptor, 0);
  if (result && files_run_out()) {
    throw Failure(Status::kInvalid,
                  "each shared page keeps a file open, and this process has reached its "
                  "hard limit of " +
                      std::to_string(limit) + " open files (ulimit -Hn)");
  }
  check(result, "cuMemExportToShareableHandle");
  return page.descriptor = set_aside(file);
}

}  // namespace binpool
