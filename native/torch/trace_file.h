// Appends lines to a file in bounded memory. A line is on its way to the disk within a tenth of a second,
// whatever the program is doing, so a process that hangs or is killed loses no more than that.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

namespace binpool {

class TraceFile {
 public:
  // The caller keeps `descriptor` open until `close` returns.
  explicit TraceFile(int descriptor) : descriptor_(descriptor), flusher_([this] { flush_until_closed(); }) {}
  ~TraceFile() { close({}); }

  void append(std::string_view line, bool urgent = false) {
    std::lock_guard lock(mutex_);
    if (closed_) return;
    buffer_ += line;
    if (urgent || buffer_.size() >= kBufferBytes) flush();
  }

  // Ends the file with `last`. Returns the errno of the first write that failed, or 0.
  int close(std::string_view last) {
    {
      std::lock_guard lock(mutex_);
      if (closed_) return error_;
      closed_ = true;
      buffer_ += last;
      flush();
      buffer_.shrink_to_fit();
    }
    closing_.notify_one();
    flusher_.join();
    return error_;
  }

 private:
  static constexpr size_t kBufferBytes = 256 << 10;
  static constexpr std::chrono::milliseconds kInterval{100};

  // Nothing is written after a failure: a trace may stop early, but it never has a hole.
  void flush() {
    for (size_t done = 0; done < buffer_.size() && !error_;) {
      const ssize_t written = ::write(descriptor_, buffer_.data() + done, buffer_.size() - done);
      if (written >= 0) {
        done += written;
      } else if (errno != EINTR) {
        error_ = errno;
      }
    }
    buffer_.clear();
  }

  void flush_until_closed() {
    std::unique_lock lock(mutex_);
    while (!closing_.wait_for(lock, kInterval, [this] { return closed_; })) flush();
  }

  const int descriptor_;
  std::mutex mutex_;
  std::condition_variable closing_;
  std::string buffer_;
  bool closed_ = false;
  int error_ = 0;
  std::thread flusher_;  // last, so that it starts once the rest exists
};

}  // namespace binpool
