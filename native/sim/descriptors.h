// What the simulator remembers of cuDNN's backend descriptors, which the real library owns.
#pragma once

#include <cudnn.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "calls.h"

#pragma GCC visibility push(hidden)
namespace sim {

// A tensor that an execution must be given device memory for.
struct Operand {
  int64_t uid, alignment, bytes;
};

struct Graph {
  std::string json;  // {"type": n, "<attribute number>": [values or nested descriptors], ...}
  std::vector<Operand> operands;
};

struct Shadow {
  cudnnBackendDescriptorType_t type;
  std::map<int, std::string> attributes = {};         // as JSON arrays
  std::map<int, std::vector<int64_t>> integers = {};  // the attributes that are integers or pointers
  std::vector<Operand> operands = {};
  std::shared_ptr<const Graph> graph = {};  // passed from a graph to its engines, configurations and plans

  int64_t integer(int attribute, int64_t otherwise = 0) const;
};

Shadow& shadow_of(cudnnBackendDescriptor_t descriptor);
void* cudnn_symbol(const char* name);

}  // namespace sim
#pragma GCC visibility pop

#define REAL(name)                                                                            \
  ([] {                                                                                       \
    static const auto function = reinterpret_cast<decltype(&name)>(sim::cudnn_symbol(#name)); \
    return function;                                                                          \
  }())
