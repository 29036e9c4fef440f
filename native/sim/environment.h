#pragma once

#include <cstdlib>

// The number in an environment variable that tools/sim sets.
static inline long long setting(const char* name, long long otherwise) {
  const char* text = getenv(name);
  return text && *text ? atoll(text) : otherwise;
}
