// Byte counts for messages, as alloc/sizes.py prints them.
#pragma once

#include <cstdio>
#include <string>

namespace binpool {

inline std::string format_size(size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  int power = (63 - __builtin_clzll(bytes)) / 10;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %ciB", double(bytes) / double(size_t{1} << 10 * power),
                " KMGTPE"[power]);
  return text;
}

}  // namespace binpool
