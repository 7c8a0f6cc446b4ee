// NVIDIA's driver, loaded at run time so that the library also loads where there is none.
#pragma once

#include <cstddef>

#include "cuda/arguments.h"

namespace gemkiln::cuda {

// X(name, parameters...). tests/ops/cuda/abi_check.cc holds these against the official header.
#define GEMKILN_DRIVER_FUNCTIONS(X)                                                              \
  X(cuGetErrorString, int, const char**)                                                         \
  X(cuCtxGetCurrent, void**)                                                                     \
  X(cuCtxSetCurrent, void*)                                                                      \
  X(cuStreamGetCtx, void*, void**)                                                               \
  X(cuCtxGetDevice, int*)                                                                        \
  X(cuDeviceGetAttribute, int*, int, int)                                                        \
  X(cuModuleLoadData, void**, const void*)                                                       \
  X(cuModuleGetFunction, void**, void*, const char*)                                             \
  X(cuFuncSetAttribute, void*, int, int)                                                         \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)                                                                       \
  X(cuMemcpyDtoDAsync_v2, void*, const void*, size_t, void*)

inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kMaxDynamicSharedBytes = 8;

// Both throw.
void* driver_function(const char* name);
void check(int result, const char* action);

template <typename Arguments>
struct Kernel {
  const char* name;
  unsigned threads, shared_bytes;
};

namespace kernel {
#define GEMKILN_DECLARE(name, Arguments, threads, bytes) \
  inline constexpr Kernel<Arguments> name{#name, threads, bytes};
GEMKILN_CUDA_KERNELS(GEMKILN_DECLARE)
#undef GEMKILN_DECLARE
}  // namespace kernel

struct Grid {
  int x, y = 1, z = 1;
};

struct Module;

// Only a context's first Stream, which loads the fatbin, waits for the device or allocates. So the
// work of later ones can be captured in a graph.
class Stream {
 public:
  Stream(const void* fatbin, void* handle);

  int multiprocessors() const;
  void copy(void* to, const void* from, size_t bytes) const;

  template <typename Arguments>
  void launch(const Kernel<Arguments>& kernel, Grid grid, Arguments arguments) const {
    launch(kernel.name, grid, kernel.threads, kernel.shared_bytes, &arguments);
  }

 private:
  void launch(const char* name, Grid grid, unsigned threads, unsigned shared_bytes,
              void* arguments) const;

  const Module& module_;
  void* handle_;
};

}  // namespace gemkiln::cuda
