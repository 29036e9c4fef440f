// Where torch's allocator interface differs between versions. The TORCH_HAS_* macros come from
// alloc/adapter.py, which reads them off the installed header.
#pragma once

#include "state.h"

#ifdef TORCH_HAS_SNAPSHOT_TRACES
#define IF_SNAPSHOT_TRACES(parameter) , parameter
#else
#define IF_SNAPSHOT_TRACES(parameter)
#endif

#ifdef TORCH_HAS_SKIP_ACTIONS
#define IF_SKIP_ACTIONS(parameter) , parameter
#else
#define IF_SKIP_ACTIONS(parameter)
#endif

#ifdef TORCH_HAS_OOM_FLAG
#define IF_OOM_FLAG(parameter) , parameter
#else
#define IF_OOM_FLAG(parameter)
#endif

namespace binpool {

#ifdef TORCH_HAS_SHARED_POOL_ALLOCATOR
using PoolAllocator = std::shared_ptr<torch_alloc::CUDAAllocator>;
#else
using PoolAllocator = torch_alloc::CUDAAllocator*;
#endif

}  // namespace binpool
