// The management library, as far as torch uses it: to count devices without initialising CUDA, and to
// word an out-of-memory error. It is a library of its own, because callers open it by name.
#include "environment.h"

namespace {
constexpr int kNotSupported = 3;
}

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlInit() { return 0; }
int nvmlInitWithFlags() { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString() { return "not simulated"; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = setting("BINPOOL_SIM_DEVICES", 1);
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, const void** device) {
  *device = &kNotSupported;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return 0;
}

// Left as the caller zeroed it: the device is on no fabric.
int nvmlDeviceGetGpuFabricInfoV() { return 0; }

int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = setting("BINPOOL_SIM_DRIVER", 0);
  return *version ? 0 : kNotSupported;
}
}
