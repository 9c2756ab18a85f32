// A fake libcuda.so.1, with the functions that Triton needs to load and launch a kernel. It only reports launches.
#include <cstdint>

struct LaunchConfig {  // the start of CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  uintptr_t stream;
};

extern "C" {

void (*on_launch)(uintptr_t function, unsigned programs, uintptr_t stream, void** parameters);

int cuCtxGetCurrent(uintptr_t* context) { return *context = 1, 0; }
int cuDeviceGet(int* device, int) { return *device = 0, 0; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 49152, 0; }
int cuFuncGetAttribute(int* value, int, void*) { return *value = 1024, 0; }
int cuModuleLoadData(uintptr_t* module, const void*) { return *module = 1, 0; }
int cuModuleUnload(uintptr_t) { return 0; }
int cuModuleGetFunction(uintptr_t* function, uintptr_t, const char*) {
  static uintptr_t count = 0;
  return *function = ++count, 0;
}
int cuPointerGetAttribute(uintptr_t* on_device, int, uintptr_t address) { return *on_device = address, 0; }
int cuLaunchKernelEx(const LaunchConfig* config, uintptr_t function, void** parameters, void**) {
  return on_launch(function, config->grid[0], config->stream, parameters), 0;
}
}
