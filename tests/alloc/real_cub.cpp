// CUB's own allocator behind a C interface, as the reference for policy="cub".
#include <cuda_runtime.h>

#include <cub/util_allocator.cuh>

extern "C" {

void* cub_create(unsigned growth, unsigned min_bin, unsigned max_bin, size_t max_cached) {
  return growth ? new cub::CachingDeviceAllocator(growth, min_bin, max_bin, max_cached)
                : new cub::CachingDeviceAllocator();
}

void* cub_allocate(cub::CachingDeviceAllocator* allocator, size_t size, cudaStream_t stream) {
  void* pointer = nullptr;
  return allocator->DeviceAllocate(&pointer, size, stream) == cudaSuccess ? pointer : nullptr;
}

int cub_free(cub::CachingDeviceAllocator* allocator, void* pointer) { return allocator->DeviceFree(pointer); }
}
