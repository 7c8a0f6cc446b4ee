// A libcuda.so.1 that runs our kernels' source on the host, and refuses what a device would.
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "cuda/driver.h"
#include "cuda/kernels.cu"

namespace {

using namespace gemkiln::cuda;

enum Result { kSuccess = 0, kInvalidValue = 1, kBadImage = 200, kNoContext = 201, kNotFound = 500 };

struct Function {
  const char* name;
  void (*run)(void*);
  size_t shared_limit = 48 * 1024;
};

#define GEMKILN_ENTRY(name, Arguments, ...) \
  {#name, [](void* arguments) { name(*static_cast<Arguments*>(arguments)); }},
Function functions[] = {GEMKILN_CUDA_KERNELS(GEMKILN_ENTRY)};

constexpr uint32_t kFatbinMagic = 0xBA55ED50;
char context, stream;
thread_local void* current_context;

int give(void** to, void* handle) {
  *to = handle;
  return kSuccess;
}

int copy(void* to, const void* from, size_t bytes) {
  if (!current_context) return kNoContext;
  std::memcpy(to, from, bytes);
  return kSuccess;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorString(int, const char** text) {
  *text = nullptr;
  return kInvalidValue;
}

int cuCtxGetCurrent(void** to) { return give(to, current_context); }
int cuCtxSetCurrent(void* chosen) { return give(&current_context, chosen); }
int cuStreamGetCtx(void* of, void** to) { return of ? give(to, &context) : kNoContext; }

int cuCtxGetDevice(int* device) {
  *device = 0;
  return current_context ? kSuccess : kNoContext;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = 48;
  return attribute == kMultiprocessorCount ? kSuccess : kInvalidValue;
}

int cuModuleLoadData(void** module, const void* image) {
  if (!current_context) return kNoContext;
  if (uintptr_t(image) % 8 || std::memcmp(image, &kFatbinMagic, 4)) return kBadImage;
  return give(module, functions);
}

int cuModuleGetFunction(void** to, void*, const char* name) {
  for (Function& function : functions) {
    if (!std::strcmp(function.name, name)) return give(to, &function);
  }
  return kNotFound;
}

int cuFuncSetAttribute(void* function, int attribute, int bytes) {
  if (attribute != kMaxDynamicSharedBytes || size_t(bytes) > shim::kMaxSharedBytes) {
    return kInvalidValue;
  }
  static_cast<Function*>(function)->shared_limit = bytes;
  return kSuccess;
}

int cuLaunchKernel(void* handle, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned height, unsigned depth, unsigned shared_bytes, void* on,
                   void** arguments, void**) {
  const Function& function = *static_cast<Function*>(handle);
  if (!current_context) return kNoContext;
  const bool grid_fits = x - 1 < 0x7FFFFFFF && y - 1 < 0xFFFF && z - 1 < 0xFFFF;
  const bool block_fits = threads - 1 < shim::kMaxThreads && threads % shim::kLanes == 0 &&
                          height * depth == 1 && shared_bytes <= function.shared_limit;
  // The default stream would not wait for ONNX Runtime's.
  if (!grid_fits || !block_fits || !on) return kInvalidValue;
  // At the real model's sizes, only the launches can be checked here.
  if (std::getenv("SHIM_SKIPS_KERNELS")) return kSuccess;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  shim::run_grid({x, y, z}, threads, shared_bytes, function.run, arguments[0]);
  return kSuccess;
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, void*) {
  return copy(to, from, bytes);
}

// The rest serves the check program alone.
int cuInit(unsigned) { return kSuccess; }
int cuDevicePrimaryCtxRetain(void** to, int) { return give(to, &context); }
int cuStreamCreate(void** to, unsigned) { return give(to, &stream); }
int cuCtxSynchronize() { return kSuccess; }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) { return copy(to, from, bytes); }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) { return copy(to, from, bytes); }
int cuMemAlloc_v2(void** to, size_t bytes) { return posix_memalign(to, 256, bytes); }

int cuMemFree_v2(void* data) {
  std::free(data);
  return kSuccess;
}
}
#pragma GCC visibility pop
