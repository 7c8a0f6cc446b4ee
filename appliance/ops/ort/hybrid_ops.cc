// DeltaNet and SigmoidGate. docs/families.md describes their inputs.
#include <cmath>

#include "cpu/delta_net.h"
#include "cuda/fatbin.h"
#include "cuda/launch.h"
#include "ort/call.h"

namespace gemkiln::ort {
namespace {

using Copy = std::function<void(float* to, const float* from, size_t count)>;

DeltaNet read_delta_net(const Call& call, float epsilon, const Copy& copy) {
  const Tensor mixed = call.input(0, {kAnySize, kAnySize});
  const Tensor states = call.input(8, Shape(4, kAnySize));
  const int rows = mixed.size(0), channels = mixed.size(1), pages = states.size(0);
  const int heads = states.size(1), key_size = states.size(2), value_size = states.size(3);
  const int key_width = (channels - heads * value_size) / 2;
  require(key_size > 0 && value_size > 0 && heads > 0 && key_width > 0 &&
              2 * key_width + heads * value_size == channels && key_width % key_size == 0 &&
              heads % (key_width / key_size) == 0,
          "the channels do not match the state's heads");
  const Tensor filter = call.input(4, {channels, 1, kAnySize});
  const Tensor logs = call.input(9, {pages, kAnySize, channels + 2 * heads});
  require(filter.size(2) > 0 && logs.size(1) >= filter.size(2), "the log is too short");
  const Tensor passages = call.input(10, {kAnySize, sizeof(Passage) / sizeof(int32_t)});
  // The runtime binds a buffer's input and output to one address; any other caller gets a copy.
  const auto updated = [&](size_t output, const Tensor& buffer) {
    float* data = call.output<float>(output, buffer.shape);
    size_t count = 1;
    for (const int64_t size : buffer.shape) count *= size;
    if (data != buffer.data) copy(data, buffer.as<float>(), count);
    return data;
  };
  return {.rows = rows,
          .sequences = passages.size(0),
          .pages = pages,
          .key_heads = key_width / key_size,
          .value_heads = heads,
          .key_size = key_size,
          .value_size = value_size,
          .channels = channels,
          .taps = filter.size(2),
          .log_lines = logs.size(1),
          .epsilon = epsilon,
          .mixed = mixed.as<float>(),
          .decays = call.input(1, {rows, heads}).as<float>(),
          .strengths = call.input(2, {rows, heads}).as<float>(),
          .gates = call.input(3, {rows, heads * value_size}).as<float>(),
          .filter = filter.as<float>(),
          .log_rates = call.input(5, {heads}).as<float>(),
          .biases = call.input(6, {heads}).as<float>(),
          .weight = call.input(7, {value_size}).as<float>(),
          .passages = passages.as<Passage>(),
          .states = updated(1, states),
          .logs = updated(2, logs),
          .out = call.output<float>(0, {rows, heads * value_size})};
}

Compute create_delta_net(const Attributes& attributes) {
  return [epsilon = attributes.real("epsilon")](const Call& call) {
    const auto copy = [](float* to, const float* from, size_t n) { std::copy_n(from, n, to); };
    delta_net(call.machine, read_delta_net(call, epsilon, copy));
  };
}

Compute create_cuda_delta_net(const Attributes& attributes) {
  return [epsilon = attributes.real("epsilon")](const Call& call) {
    const cuda::Stream stream(cuda::fatbin(), call.stream());
    const auto copy = [&](float* to, const float* from, size_t n) {
      stream.copy(to, from, n * sizeof(float));
    };
    cuda::delta_net(stream, read_delta_net(call, epsilon, copy));
  };
}

Compute create_sigmoid_gate(const Attributes&) {
  return [](const Call& call) {
    const Tensor x = call.input(0, {kAnySize, kAnySize});
    const float* gates = call.input(1, x.shape).as<float>();
    float* out = call.output<float>(0, x.shape);
    const size_t width = x.size(1);
    call.machine.for_rows(x.size(0), [&](size_t begin, size_t end) {
      for (size_t at = begin * width; at < end * width; ++at) {
        out[at] = x.as<float>()[at] / (1 + std::exp(-gates[at]));
      }
    });
  };
}

Operator delta_net_operator(Compute (*create)(const Attributes&)) {
  std::vector inputs(10, Type::kFloat);
  inputs.push_back(Type::kInt32);
  return {"DeltaNet", inputs, std::vector(3, Type::kFloat), create};
}

}  // namespace

Operator cuda_delta_net_operator() { return delta_net_operator(create_cuda_delta_net); }

std::vector<Operator> hybrid_operators() {
  using enum Type;
  return {delta_net_operator(create_delta_net),
          {"SigmoidGate", {kFloat, kFloat}, {kFloat}, create_sigmoid_gate}};
}

}  // namespace gemkiln::ort
