#include "driver.h"

namespace binpool {

Driver driver;

void check(cu::Result result, const char* call) {
  if (result == cu::kSuccess) return;
  const char* name = nullptr;
  if (driver.cuGetErrorName(result, &name) != cu::kSuccess || !name) name = "an unknown error";
  throw Failure(result == cu::kOutOfMemory ? Status::kOutOfMemory : Status::kDriver,
                std::string(call) + " failed with " + name + " (" + std::to_string(result) + ")");
}

bool granted(cu::Result result, const char* call) {
  if (result == cu::kOutOfMemory) return false;
  check(result, call);
  return true;
}

}  // namespace binpool

const char* binpool_driver_symbols() {
#define X(name, version, required, parameters) #name " " #version " " #required "\n"
  return BINPOOL_DRIVER(X);
#undef X
}

void binpool_set_driver(void* const* addresses) {
  using binpool::driver;
#define X(name, version, required, parameters) \
  driver.name = reinterpret_cast<decltype(driver.name)>(*addresses++);
  BINPOOL_DRIVER(X)
#undef X
}
