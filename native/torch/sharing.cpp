// Tensors shared between processes. Handles are written in torch's own format and opened by torch's own
// allocator, so the receiving process need not have binpool installed.
#include <c10/cuda/CUDAGuard.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <optional>

#include "../core/format.h"
#include "adapter.h"

namespace binpool {
namespace {

constexpr char kUseMalloc[] =
    "The process that owns the tensor can avoid this with binpool.alloc.install(backing=\"malloc\") or "
    "BINPOOL_BACKING=malloc.";

constexpr char kPagesHandle = 'e';

struct Located {
  int device;
  Extent extent;
};

std::optional<Located> locate(void* pointer) {
  std::optional<Located> found;
  each_core([&](int device, Core& core) {
    if (Extent extent; core.extent(reinterpret_cast<Address>(pointer), extent)) found = {device, extent};
  });
  return found;
}

template <class Value>
void put(std::string& bytes, Value value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

std::string segment_handle(const Located& block) {
  c10::cuda::CUDAGuard guard(block.device);
  cudaIpcMemHandle_t handle;
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(block.extent.base)));
  return {reinterpret_cast<const char*>(&handle), sizeof handle};
}

// A version, the kind, our pid, the page size and count, and a descriptor for each page.
std::string pages_handle(const Located& block, char version) {
  const Extent& extent = block.extent;
  TORCH_CHECK(version == 2 || version == 3, "binpool does not know this torch's format for shared pages. ",
              kUseMalloc);
  std::string handle{version, kPagesHandle};
  put<uint64_t>(handle, getpid());
  put<uint64_t>(handle, extent.page_size);
  put<uint64_t>(handle, extent.size / extent.page_size);
  if (version == 3) put<uint64_t>(handle, 1);  // the pages go by file descriptor
  for (Address page = extent.base; page < extent.base + extent.size; page += extent.page_size) {
    Status status;
    put(handle, core_of(block.device).export_page(page, status));
    TORCH_CHECK(status.code == Status::kOk, "binpool cannot share this tensor: ", status.message, ". ",
                kUseMalloc);
  }
  return handle;
}

// torch reserves 9/8 of the card in addresses for each handle of pages that is open.
std::string lack_of_addresses(size_t card_bytes) {
  size_t each = card_bytes / 8 * 9;
  void* trial = mmap(nullptr, each, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (trial != MAP_FAILED) return munmap(trial, each), "";
  rlimit addresses{};
  getrlimit(RLIMIT_AS, &addresses);
  bool rationed = addresses.rlim_cur != RLIM_INFINITY;
  return "This process has reached the limit of its address space" +
         (rationed ? " (ulimit -v, " + format_size(addresses.rlim_cur) + ")" : "") + ": torch reserves " +
         format_size(each) +
         " of it for each such tensor that is open. Keep fewer open, or share views of one. ";
}

}  // namespace

void* Adapter::getBaseAllocation(void* pointer, size_t* size) {
  std::optional<Located> block = locate(pointer);
  if (!block) return original_.getBaseAllocation(pointer, size);
  if (size) *size = block->extent.size;
  return reinterpret_cast<void*>(block->extent.base);
}

torch_alloc::ShareableHandle Adapter::shareIpcHandle(void* pointer) {
  std::optional<Located> block = locate(pointer);
  if (!block) return original_.shareIpcHandle(pointer);
  ptrdiff_t offset = reinterpret_cast<Address>(pointer) - block->extent.base;
  if (!block->extent.page_size) return {offset, segment_handle(*block)};
  return {offset, pages_handle(*block, handle_version(block->device))};
}

// torch names the version of its format nowhere but in its own handles, so have it make one.
char Adapter::handle_version(Device device) {
  static std::atomic<char> version{0};
  if (!version) {
    c10::cuda::CUDAGuard guard(device);
    {
      c10::DataPtr sample = own(serve_from_pool(1, {nullptr, device, true}), device);
      version = original_.shareIpcHandle(sample.get()).handle.at(0);
    }
    trim_original();
  }
  return version;
}

std::shared_ptr<void> Adapter::getIpcDevPtr(std::string handle) {
  bool pages = handle.size() != sizeof(cudaIpcMemHandle_t) && handle.size() > 1 && handle[1] == kPagesHandle;
  try {
    return original_.getIpcDevPtr(std::move(handle));
  } catch (const c10::Error& error) {
    if (!pages) throw;
    TORCH_CHECK(false, "Cannot open a CUDA tensor that another process shared as pages: ",
                error.what_without_backtrace(), "\n",
                lack_of_addresses(total_bytes(c10::cuda::current_device())), kUseMalloc);
  }
}

}  // namespace binpool
