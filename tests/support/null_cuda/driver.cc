// The driver's side of the null runtime, which is all that our own kernels use.
#include <set>
#include <string>

namespace {

// Those that have been launched, with a space after each.
std::string launched;

int give(void** out, const void* value) {
  *out = const_cast<void*>(value);
  return 0;
}

}  // namespace

extern "C" {

int null_cuda_launch(const char* name);

const char* null_cuda_kernels() { return launched.c_str(); }

int cuCtxGetCurrent(void** context) { return give(context, &launched); }
int cuModuleLoadData(void** module, const void* image) { return give(module, image); }
int cuModuleGetFunction(void** function, void*, const char* name) {
  static std::set<std::string> names;
  return give(function, names.insert(name).first->c_str());
}
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuDeviceGetAttribute(int* processors, int, int) {
  *processors = 48;
  return 0;
}
int cuLaunchKernel(const char* function) {
  const std::string entry = std::string(function) + " ";
  if (launched.find(entry) == std::string::npos) launched += entry;
  return null_cuda_launch(function);
}
}
