// What the checks share: device memory, the CPU's operations, and a verdict.
#pragma once

#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/machine.h"
#include "cuda/launch.h"
#include "simd/bf16.h"

namespace gemkiln {

// X(name, parameters...), beyond those of cuda/driver.h.
#define GEMKILN_CHECK_FUNCTIONS(X)               \
  X(cuInit, unsigned)                            \
  X(cuDevicePrimaryCtxRetain, void**, int)       \
  X(cuStreamCreate, void**, unsigned)            \
  X(cuCtxSynchronize)                            \
  X(cuMemAlloc_v2, void**, size_t)               \
  X(cuMemFree_v2, void*)                         \
  X(cuMemcpyHtoD_v2, void*, const void*, size_t) \
  X(cuMemcpyDtoH_v2, void*, const void*, size_t)

namespace driver {
#define GEMKILN_DEFINE(name, ...)                                                               \
  inline void name(auto... arguments) {                                                         \
    const auto function = reinterpret_cast<int (*)(__VA_ARGS__)>(cuda::driver_function(#name)); \
    cuda::check(function(arguments...), #name);                                                 \
  }
GEMKILN_CHECK_FUNCTIONS(GEMKILN_DEFINE)
GEMKILN_DEFINE(cuCtxSetCurrent, void*)
#undef GEMKILN_DEFINE
}  // namespace driver

// Device memory that lasts as long as this does. Each piece is exactly as large as was asked.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory();

  // With `misaligned`, it starts one element past an aligned address.
  template <typename T>
  T* upload(const std::vector<T>& values, bool misaligned = false) {
    return static_cast<T*>(put(values.data(), values.size() * sizeof(T), misaligned * sizeof(T)));
  }

  // NaN in every floating type, and -1 in every other.
  template <typename T>
  T* unwritten(size_t count) {
    return reinterpret_cast<T*>(upload(std::vector<uint8_t>(count * sizeof(T), 0xFF)));
  }

  // With whatever it held before.
  void* reserve(size_t bytes);

 private:
  void* put(const void* data, size_t bytes, size_t offset);

  std::vector<void*> pieces_;
};

template <typename T>
std::vector<T> download(const T* data, size_t count) {
  std::vector<T> values(count);
  driver::cuCtxSynchronize();
  if (count) driver::cuMemcpyDtoH_v2(values.data(), data, count * sizeof(T));
  return values;
}

extern std::mt19937 generator;
std::vector<Bf16> normal(size_t count, float spread);
std::vector<float> widened(const std::vector<Bf16>& values);
const Machine& cpu();

// Rounding to bf16 changes a number by at most this fraction.
inline constexpr float kBf16Error = 0x1p-8f;

// The error as a fraction of `bound`. It is infinite if only one of the two is NaN.
float excess(float found, float due, float bound);
void expect(bool condition, const std::string& what);

struct DeltaShape {
  int key_heads, value_heads, key_size, value_size, taps;
};
// With no tensors yet.
DeltaNet delta_net_of(const DeltaShape& shape, int rows, int sequences, int pages);

void check_attention(const cuda::Stream& stream);
void check_sampling(const cuda::Stream& stream);
void check_rows(const cuda::Stream& stream);
void check_delta_net(const cuda::Stream& stream);
void time_kernels(const cuda::Stream& stream);
// Attention with enough blocks to fill a device, where a race would show. The shim takes minutes.
void check_real_sizes(const cuda::Stream& stream);

}  // namespace gemkiln
