// A lane is a stream's identity and its idle blocks.
#pragma once

#include <memory>
#include <unordered_map>

#include "bins.h"
#include "gpu.h"

namespace binpool {

struct Lane {
  uint64_t key;
  void* handle;       // for reports; the stream may be gone
  size_t blocks = 0;  // that point here and are not in `bins`
  Bins bins[2];       // by heap
};

class Lanes {
 public:
  explicit Lanes(Gpu& gpu) : gpu_(gpu) {}

  Lane& of(Stream stream) {
    uint64_t key = key_of(stream);
    return last_ && last_->key == key ? *last_ : find(key, stream.handle);
  }

  // Equal keys mean the same stream. The converse may fail, which costs only a later reuse.
  uint64_t key_of(Stream stream) {
    return stream.permanent ? reinterpret_cast<uintptr_t>(stream.handle) : identify(stream.handle);
  }

  size_t size() const { return lanes_.size(); }

  template <class Visit>
  void each(Visit visit) const {
    for (const auto& [key, lane] : lanes_) visit(*lane);
  }

 private:
  uint64_t identify(void* handle);
  Lane& find(uint64_t key, void* handle);
  void retire_unused();

  Gpu& gpu_;
  Lane* last_ = nullptr;
  std::unordered_map<uint64_t, std::unique_ptr<Lane>> lanes_;
  size_t retire_at_ = 8;
};

}  // namespace binpool
