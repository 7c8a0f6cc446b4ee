// A CUDA runtime that keeps books and computes nothing. NULL_CUDA_SM chooses the device it plays.
//
// Unless built with KEEP_DATA, its memory is address space that the host may not touch, and all
// that is read from it is zero. So a model of any size loads, and a stray access is a crash.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace {

#ifdef KEEP_DATA
constexpr bool kKeepData = true;
#else
constexpr bool kKeepData = false;
#endif

// In the order of `Counts` in __init__.py.
struct Counts {
  int64_t held, peak, to_device, to_host, on_device, largest_upload, launches, waits, timings,
      captures, replays, capture_faults;
};

struct Books {
  std::mutex mutex;
  Counts counts{};
  std::map<void*, size_t> blocks;
  std::map<const void*, const char*> kernel_names;
  bool capturing = false, tracing = false;
  std::string trace;  // a line for each launch, copy and wait

  void note(const char* kind, const std::string& detail) {
    if (tracing) trace += kind + (" " + detail) + "\n";
  }
};

// The provider calls in from its static constructors and destructors, so this is never destroyed.
struct Locked {
  Books& books = *[] {
    static Books* const only = new Books;
    return only;
  }();
  std::lock_guard<std::mutex> lock{books.mutex};
  Books* operator->() { return &books; }
};

int64_t setting(const char* name, int64_t usual) {
  const char* value = std::getenv(name);
  return value ? std::atoll(value) : usual;
}

// An A100 of 40 GB, or a GB10.
cudaDeviceProp properties() {
  const int sm = setting("NULL_CUDA_SM", 80);
  const bool a100 = sm == 80;
  cudaDeviceProp device{};
  std::strcpy(device.name, a100 ? "Null A100" : "Null GB10");
  device.major = sm / 10;
  device.minor = sm % 10;
  device.integrated = sm == 121;
  device.totalGlobalMem = setting("NULL_CUDA_BYTES", a100 ? 40'000'000'000 : 128'000'000'000);
  device.multiProcessorCount = a100 ? 108 : 48;
  device.maxThreadsPerMultiProcessor = a100 ? 2048 : 1536;
  device.sharedMemPerMultiprocessor = (a100 ? 164 : 100) << 10;
  device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor - 1024;
  device.sharedMemPerBlock = 48 << 10;
  device.warpSize = 32;
  device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
  device.maxThreadsDim[2] = 64;
  device.maxGridSize[0] = INT32_MAX;
  device.maxGridSize[1] = device.maxGridSize[2] = UINT16_MAX;
  return device;
}

template <typename Value, typename Given>
cudaError_t give(Value* out, Given value) {
  *out = Value(value);
  return cudaSuccess;
}

template <typename Handle>
cudaError_t new_handle(Handle* out) {
  return give(out, std::malloc(1));
}

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};
thread_local Configuration pushed;

// Most callers never look at a launch's status, so one that a device would refuse ends the process.
cudaError_t launched(const void* kernel, dim3 grid, dim3 block, size_t shared) {
  const size_t threads = size_t(block.x) * block.y * block.z;
  const bool is_empty = !(grid.x && grid.y && grid.z && threads);
  if (is_empty || grid.y > 65535 || grid.z > 65535 || threads > 1024 ||
      shared > properties().sharedMemPerBlockOptin) {
    std::fprintf(stderr, "A launch of %ux%ux%u blocks of %zu threads and %zu shared bytes\n",
                 grid.x, grid.y, grid.z, threads, shared);
    std::abort();
  }
  Locked books;
  ++books->counts.launches;
  books->note("launch", books->kernel_names.at(kernel));
  return cudaSuccess;
}

// A graph cannot hold this, or would replay it from memory that is gone.
cudaError_t not_for_capture() {
  Locked books;
  books->counts.capture_faults += books->capturing;
  return cudaSuccess;
}

cudaError_t waited() {
  not_for_capture();
  Locked books;
  ++books->counts.waits;
  books->note("wait", "");
  return cudaSuccess;
}

cudaError_t copy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  if (kind != cudaMemcpyDeviceToDevice) not_for_capture();
  Locked books;
  Counts& counts = books->counts;
  books->note(kind == cudaMemcpyHostToDevice   ? "upload"
              : kind == cudaMemcpyDeviceToHost ? "download"
                                               : "copy",
              std::to_string(size));
  if (kind == cudaMemcpyHostToDevice) {
    counts.to_device += size;
    counts.largest_upload = std::max<int64_t>(counts.largest_upload, size);
  }
  if (kind == cudaMemcpyDeviceToHost) counts.to_host += size;
  if (kind == cudaMemcpyDeviceToDevice) counts.on_device += size;
  if (kKeepData || kind == cudaMemcpyHostToHost) {
    std::memmove(target, source, size);
  } else if (kind == cudaMemcpyDeviceToHost) {
    std::memset(target, 0, size);
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

void null_cuda_counts(Counts* out) { *out = Locked()->counts; }

// Starts or stops a trace, and gives what was traced since the last call.
const char* null_cuda_trace(bool tracing) {
  static std::string given;
  Locked books;
  books->tracing = tracing;
  given = std::exchange(books->trace, "");
  return given.c_str();
}

// For the stand-ins of the driver and cuBLAS.
int null_cuda_launch(const char* name) {
  Locked books;
  ++books->counts.launches;
  books->note("launch", name);
  return 0;
}

cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, 13000); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, 13000); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) { return give(out, properties()); }
const char* cudaGetErrorName(cudaError_t) { return "null"; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "not supported";
}

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp device = properties();
  const std::map<cudaDeviceAttr, size_t> known = {
      {cudaDevAttrComputeCapabilityMajor, device.major},
      {cudaDevAttrComputeCapabilityMinor, device.minor},
      {cudaDevAttrIntegrated, device.integrated},
      {cudaDevAttrMultiProcessorCount, device.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerBlock, device.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, device.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxSharedMemoryPerBlock, device.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, device.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, device.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxGridDimX, device.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, device.maxGridSize[1]},
      {cudaDevAttrWarpSize, device.warpSize},
  };
  return give(out, known.contains(attribute) ? known.at(attribute) : 0);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = properties().totalGlobalMem;
  return *total ? give(free, *total - Locked()->counts.held) : cudaErrorNotSupported;
}

cudaError_t cudaMalloc(void** block, size_t size) {
  not_for_capture();
  Locked books;
  const size_t total = properties().totalGlobalMem;
  if (total && books->counts.held + size > total) return cudaErrorMemoryAllocation;
  if (!size) return give(block, nullptr);
  *block = mmap(nullptr, size, kKeepData ? PROT_READ | PROT_WRITE : PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  books->counts.held += books->blocks[*block] = size;
  books->counts.peak = std::max(books->counts.peak, books->counts.held);
  return cudaSuccess;
}

cudaError_t cudaFree(void* block) {
  if (!block) return cudaSuccess;
  not_for_capture();
  Locked books;
  const auto freed = books->blocks.extract(block);
  if (!freed) std::abort();
  munmap(block, freed.mapped());
  books->counts.held -= freed.mapped();
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t size, unsigned) {
  return posix_memalign(block, 4096, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}
cudaError_t cudaMallocHost(void** block, size_t size) { return cudaHostAlloc(block, size, 0); }
cudaError_t cudaFreeHost(void* block) {
  std::free(block);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  copy(target, source, size, kind);
  return waited();
}
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t) {
  return copy(target, source, size, kind);
}
cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t) {
  Locked()->note("fill", std::to_string(size));
  if (kKeepData) std::memset(target, value, size);
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return new_handle(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return new_handle(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return new_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return new_handle(event); }
cudaError_t cudaEventElapsedTime(float* time, cudaEvent_t, cudaEvent_t) {
  ++Locked()->counts.timings;
  return give(time, 1);
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return waited(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return waited(); }
cudaError_t cudaDeviceSynchronize() { return waited(); }

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return give(&Locked()->capturing, true);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, Locked()->capturing);
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Locked books;
  books->capturing = false;
  ++books->counts.captures;
  return new_handle(graph);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t, unsigned long long) {
  return new_handle(ready);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  ++Locked()->counts.replays;
  return cudaSuccess;
}

// What nvcc's generated code calls, and what libraries ask before they launch.
void* __cudaRegisterFatBinary(void* image) { return image; }
void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  Locked()->kernel_names[stub] = name;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return give(kernel, stub); }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return give(&pushed, Configuration{grid, block, shared, stream});
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* on) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared;
  return give(on, pushed.stream);
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared) {
  return launched(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared,
                             cudaStream_t) {
  return launched(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void**) {
  return launched(kernel, how->gridDim, how->blockDim, how->dynamicSmemBytes);
}
// By this refusal, the experts learn which of their tactics a device cannot run.
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute attribute, int value) {
  const bool is_too_much = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
                           size_t(value) > properties().sharedMemPerBlockOptin;
  return is_too_much ? cudaErrorInvalidValue : cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  // An sm_121 device runs the provider's sm_120 code, and cub refuses a version it was not built
  // for.
  out->binaryVersion = out->ptxVersion = setting("NULL_CUDA_SM", 80) / 10 * 10;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return give(blocks, 1);
}
}
