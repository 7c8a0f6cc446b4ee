#include "ort/call.h"

#include <exception>
#include <mutex>
#include <stdexcept>
#include <thread>

namespace gemkiln::ort {
namespace {

std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) {
    if (!text.empty()) text += ", ";
    text += size == kAnySize ? "any" : std::to_string(size);
  }
  return "[" + text + "]";
}

// ONNX Runtime does not tell an operator the size of its pool.
int processors() {
  static const int count = std::max(1u, std::thread::hardware_concurrency());
  return count;
}

}  // namespace

void check(const Api& api, Status* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int Attributes::integer(const char* name) const {
  int64_t value;
  check(api, api.KernelInfoGetAttribute_int64(info, name, &value));
  return value;
}

float Attributes::real(const char* name) const {
  float value;
  check(api, api.KernelInfoGetAttribute_float(info, name, &value));
  return value;
}

Call::Call(const Api& api, KernelContext* context, const Kernels& kernels, Shortcuts shortcuts)
    : machine{kernels, [this](int count, const Task& task) { parallel(count, task); }, shortcuts,
              processors()},
      api_(api),
      context_(context) {}

bool Call::has_input(size_t index) const {
  size_t count;
  check(api_, api_.KernelContext_GetInputCount(context_, &count));
  return index < count;
}

Tensor Call::input(size_t index, const Shape& shape) const {
  const Value* value;
  check(api_, api_.KernelContext_GetInput(context_, index, &value));
  ShapeInfo* raw_info;
  check(api_, api_.GetTensorTypeAndShape(value, &raw_info));
  const std::unique_ptr<ShapeInfo, void (*)(ShapeInfo*)> info(raw_info,
                                                              api_.ReleaseTensorTypeAndShapeInfo);
  size_t rank;
  check(api_, api_.GetDimensionsCount(info.get(), &rank));
  void* data;
  check(api_, api_.GetTensorMutableData(const_cast<Value*>(value), &data));
  Tensor tensor{data, Type::kAny, Shape(rank)};
  check(api_, api_.GetTensorElementType(info.get(), &tensor.type));
  check(api_, api_.GetDimensions(info.get(), tensor.shape.data(), rank));
  const auto fits = [](int64_t wanted, int64_t size) {
    return wanted == kAnySize || wanted == size;
  };
  if (!std::ranges::equal(shape, tensor.shape, fits)) {
    throw std::invalid_argument("input " + std::to_string(index) + " has shape " +
                                describe(tensor.shape) + ", not " + describe(shape));
  }
  return tensor;
}

void* Call::allocate(size_t index, const Shape& shape) const {
  Value* value;
  check(api_, api_.KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  require(value, "every output must be named");
  void* data;
  check(api_, api_.GetTensorMutableData(value, &data));
  return data;
}

void* Call::stream() const {
  void* handle;
  check(api_, api_.KernelContext_GetGPUComputeStream(context_, &handle));
  return handle;
}

std::shared_ptr<void> Call::device_scratch(size_t bytes) const {
  const Value* beside;
  check(api_, api_.KernelContext_GetInput(context_, 0, &beside));
  const MemoryInfo* device;
  check(api_, api_.GetTensorMemoryInfo(beside, &device));
  Allocator* raw_allocator;
  check(api_, api_.KernelContext_GetAllocator(context_, device, &raw_allocator));
  const std::shared_ptr<Allocator> allocator(raw_allocator, api_.ReleaseAllocator);
  void* data;
  check(api_, api_.KernelContext_GetScratchBuffer(context_, device, bytes, &data));
  return {data, [&api = api_, allocator](void* used) {
            api.ReleaseStatus(api.AllocatorFree(allocator.get(), used));
          }};
}

// An exception may not leave a pool thread, so it is carried back to the caller.
void Call::parallel(int count, const Task& task) const {
  struct Job {
    const Task& task;
    std::mutex mutex;
    std::exception_ptr error;
  } job{task, {}, nullptr};
  const auto run = [](void* data, size_t index) {
    Job& shared = *static_cast<Job*>(data);
    try {
      shared.task(index);
    } catch (...) {
      const std::lock_guard lock(shared.mutex);
      shared.error = std::current_exception();
    }
  };
  check(api_, api_.KernelContext_ParallelFor(context_, run, count, 0, &job));
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace gemkiln::ort
