// Holds the CUDA kernels against the CPU's operations, through whichever libcuda.so.1 is found:
// NVIDIA's, or the shim.
#include "check.h"

#include <cmath>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <map>

namespace gemkiln {

std::mt19937 generator;

// After a fault on the device every call fails, and the first error is the one to report.
DeviceMemory::~DeviceMemory() {
  if (std::uncaught_exceptions()) return;
  for (void* piece : pieces_) driver::cuMemFree_v2(piece);
}

void* DeviceMemory::reserve(size_t bytes) {
  driver::cuMemAlloc_v2(&pieces_.emplace_back(), bytes);
  return pieces_.back();
}

void* DeviceMemory::put(const void* data, size_t bytes, size_t offset) {
  if (bytes == 0) return nullptr;
  void* start = static_cast<char*>(reserve(offset + bytes)) + offset;
  driver::cuMemcpyHtoD_v2(start, data, bytes);
  return start;
}

std::vector<Bf16> normal(size_t count, float spread) {
  std::normal_distribution<float> distribution(0, spread);
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = round_to<Bf16>(distribution(generator));
  return values;
}

std::vector<float> widened(const std::vector<Bf16>& values) {
  std::vector<float> wide(values.size());
  for (size_t i = 0; i < values.size(); ++i) wide[i] = to_float(values[i]);
  return wide;
}

const Machine& cpu() {
  static const Kernels kernels = scalar_kernels();
  static const Machine machine{kernels, [](int count, const Task& task) {
                                 for (int i = 0; i < count; ++i) task(i);
                               }};
  return machine;
}

float excess(float found, float due, float bound) {
  if (std::isnan(found) || std::isnan(due)) {
    return std::isnan(found) && std::isnan(due) ? 0 : INFINITY;
  }
  return found == due ? 0 : std::abs(found - due) / bound;
}

void expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

}  // namespace gemkiln

int main(int count, char** words) try {
  using namespace gemkiln;
  if (count == 2 && words[1] == std::string("--list")) {
#define GEMKILN_LIST(name, Arguments, ...) \
  std::printf(#name " %u %u\n", cuda::kernel::name.threads, cuda::kernel::name.shared_bytes);
    GEMKILN_CUDA_KERNELS(GEMKILN_LIST)
    return 0;
  }
  const std::map<std::string, void (*)(const cuda::Stream&)> parts{
      {"attention", check_attention},   {"delta", check_delta_net},
      {"real-sizes", check_real_sizes}, {"rows", check_rows},
      {"sampling", check_sampling},     {"speed", time_kernels}};
  expect(count == 2 || (count == 3 && parts.contains(words[2])),
         "usage: check FATBIN [attention|delta|real-sizes|rows|sampling|speed], or check --list");
  std::ifstream file(words[1], std::ios::binary);
  const std::vector<char> fatbin(std::istreambuf_iterator<char>(file), {});
  expect(!fatbin.empty(), std::string("cannot read ") + words[1]);

  void *context, *handle;
  driver::cuInit(0u);
  driver::cuDevicePrimaryCtxRetain(&context, 0);
  driver::cuCtxSetCurrent(context);
  driver::cuStreamCreate(&handle, 0u);
  // As on a new thread, the stream must bring its context along.
  driver::cuCtxSetCurrent(nullptr);
  const cuda::Stream stream(fatbin.data(), handle);

  for (const auto& [name, part] : parts) {
    generator.seed();
    if (count == 2 || name == words[2]) part(stream);
  }
  std::puts("All checks passed.");
} catch (const std::exception& error) {
  std::fprintf(stderr, "Failed: %s\n", error.what());
  std::fflush(nullptr);
  std::_Exit(1);
}
