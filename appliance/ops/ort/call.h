// An operator's view of ONNX Runtime: attributes, checked tensors and the thread pool.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cpu/machine.h"
#include "ort/abi.h"

namespace gemkiln::ort {

using Shape = std::vector<int64_t>;
inline constexpr int64_t kAnySize = -1;

// Both throw; the registration turns exceptions into a status.
void check(const Api& api, Status* status);
void require(bool condition, const char* message);

struct Tensor {
  const void* data;
  Type type;
  Shape shape;

  template <typename T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
  int size(int axis) const { return shape[axis]; }
};

struct Attributes {
  const Api& api;
  const KernelInfo* info;

  int integer(const char* name) const;
  float real(const char* name) const;
};

class Call {
 public:
  Call(const Api& api, KernelContext* context, const Kernels& kernels, Shortcuts shortcuts);

  bool has_input(size_t index) const;
  // Throws unless the input has this shape.
  Tensor input(size_t index, const Shape& shape) const;

  template <typename T>
  T* output(size_t index, const Shape& shape) const {
    return static_cast<T*>(allocate(index, shape));
  }

  // On CUDA: the stream that the run is on, and memory from the provider's arena. Once let go,
  // that is reused only by later work on the same stream.
  void* stream() const;
  std::shared_ptr<void> device_scratch(size_t bytes) const;

  const Machine machine;

 private:
  void* allocate(size_t index, const Shape& shape) const;
  void parallel(int count, const Task& task) const;

  const Api& api_;
  KernelContext* context_;
};

using Compute = std::function<void(const Call&)>;

struct Operator {
  const char* name;
  std::vector<Type> inputs;
  std::vector<Type> outputs;
  Compute (*create)(const Attributes&);
  size_t optional_inputs = 0;  // at the end
};

std::vector<Operator> attention_operators();
std::vector<Operator> matrix_operators();
std::vector<Operator> head_operators();
std::vector<Operator> hybrid_operators();
Operator cuda_delta_net_operator();
// None if the library was built without their kernels.
std::vector<Operator> cuda_operators();

}  // namespace gemkiln::ort
