// Blocks that other streams use, from `record_stream` until those streams have passed the free.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "ledger.h"

namespace binpool {

class Pending {
 public:
  Pending(Counts& counts, bool context_events) : counts_(counts), context_events_(context_events) {}

  void add_use(Block& block, Stream stream);
  // The block was freed. Its events are recorded by the next `record` or `poll`.
  void start(Block& block);
  void record();

  bool pollable() const { return !unrecorded_.empty() || !queues_.empty(); }
  // Records and queries what it may, and adds the blocks that are done to `done`, even if it then throws.
  void poll(std::vector<Block*>& done);

  std::set<int> devices() const;
  // These have been synchronised.
  void finish(const std::set<int>& devices, std::vector<Block*>& done);

 private:
  // A stream to wait for, or a whole device for a stream that may be gone by then.
  struct Source {
    int device;
    void* stream;
    bool whole_device;

    auto tie() const { return std::tie(device, stream, whole_device); }
    bool operator<(const Source& other) const { return tie() < other.tie(); }
    bool operator==(const Source& other) const { return tie() == other.tie(); }
  };

  struct Wait {
    Block* block;
    cu::Event event;
  };

  using Waiting = std::map<Source, std::deque<Wait>>;  // a queue each, so a slow stream delays only its own

  void record(const Source& source, std::deque<Wait>& waits);
  void query(const Source& source, std::deque<Wait>& waits, std::vector<Block*>& done);

  Counts& counts_;
  bool context_events_;
  std::unordered_map<Block*, std::vector<Source>> uses_;
  Waiting unrecorded_, queues_, until_synchronized_;
};

}  // namespace binpool
