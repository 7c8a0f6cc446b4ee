#include "cuda/driver.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gemkiln::cuda {

struct Module {
  int multiprocessors;
  std::map<std::string_view, void*> functions;
};

namespace {

struct Driver {
#define GEMKILN_DECLARE(name, ...) \
  int (*name)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(driver_function(#name));
  GEMKILN_DRIVER_FUNCTIONS(GEMKILN_DECLARE)
#undef GEMKILN_DECLARE
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

Module load(const void* fatbin) {
  Module module{};
  int device;
  check(driver().cuCtxGetDevice(&device), "find its device");
  check(driver().cuDeviceGetAttribute(&module.multiprocessors, kMultiprocessorCount, device),
        "describe its device");
  void* handle;
  check(driver().cuModuleLoadData(&handle, fatbin), "load gemkiln's kernels");
  const auto add = [&](const auto& kernel) {
    void*& function = module.functions[kernel.name];
    check(driver().cuModuleGetFunction(&function, handle, kernel.name), "find a kernel");
    // More than 48 KB must be asked for.
    check(driver().cuFuncSetAttribute(function, kMaxDynamicSharedBytes, kernel.shared_bytes),
          "give a kernel its shared memory");
  };
#define GEMKILN_ADD(name, ...) add(kernel::name);
  GEMKILN_CUDA_KERNELS(GEMKILN_ADD)
#undef GEMKILN_ADD
  return module;
}

// NVIDIA's runtime gives a thread its context at the first call, and ours may come before that.
void* current_context(void* stream) {
  void* context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "find its context");
  if (context) return context;
  check(driver().cuStreamGetCtx(stream, &context), "find the stream's context");
  check(driver().cuCtxSetCurrent(context), "enter the stream's context");
  return context;
}

// ONNX Runtime uses a device's primary context, which lasts as long as the process.
const Module& module_in(void* context, const void* fatbin) {
  static std::mutex mutex;
  static std::map<void*, Module> modules;
  const std::lock_guard lock(mutex);
  const auto known = modules.find(context);
  return known != modules.end() ? known->second
                                : modules.emplace(context, load(fatbin)).first->second;
}

}  // namespace

void* driver_function(const char* name) {
  static void* const library = [] {
    if (void* opened = dlopen("libcuda.so.1", RTLD_NOW)) return opened;
    throw std::runtime_error(std::string("NVIDIA's driver did not load: ") + dlerror());
  }();
  if (void* function = dlsym(library, name)) return function;
  throw std::runtime_error(std::string("NVIDIA's driver lacks ") + name);
}

void check(int result, const char* action) {
  if (result == 0) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           (text ? text : "error " + std::to_string(result)));
}

Stream::Stream(const void* fatbin, void* handle)
    : module_(module_in(current_context(handle), fatbin)), handle_(handle) {}

int Stream::multiprocessors() const { return module_.multiprocessors; }

void Stream::copy(void* to, const void* from, size_t bytes) const {
  if (bytes > 0) check(driver().cuMemcpyDtoDAsync_v2(to, from, bytes, handle_), "copy a tensor");
}

void Stream::launch(const char* name, Grid grid, unsigned threads, unsigned shared_bytes,
                    void* arguments) const {
  if (grid.x == 0) return;  // the driver refuses an empty grid
  const int result =
      driver().cuLaunchKernel(module_.functions.at(name), grid.x, grid.y, grid.z, threads, 1, 1,
                              shared_bytes, handle_, &arguments, nullptr);
  if (result != 0) check(result, (std::string("launch ") + name).c_str());
}

}  // namespace gemkiln::cuda
