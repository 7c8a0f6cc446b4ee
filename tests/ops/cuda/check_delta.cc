// Holds the DeltaNet kernel against the CPU's operation.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "check.h"
#include "cpu/delta_net.h"

namespace gemkiln {
namespace {

constexpr int kLogged = 17, kPages = 6;
// Of a tensor's largest value. Both work in fp32, and sum in different orders.
constexpr float kTolerance = 1e-4f;

// A prompt's start, a round after two accepted drafts, a short chunk on a full log, and padding.
const std::vector<Passage> kPassages{{-1, 0, 3, kLogged, 0, 70},
                                     {0, 3, 1, 4, 70, 4},
                                     {0, kLogged, 2, kLogged, 74, 2},
                                     {0, 0, 4, 0, 76, 0}};
constexpr int kRows = 76;

float worst_excess(const std::vector<float>& found, const std::vector<float>& due) {
  float largest = 0, worst = 0;
  for (const float value : due) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < due.size(); ++i) {
    worst = std::max(worst, excess(found[i], due[i], kTolerance * largest));
  }
  return worst;
}

void check_shape(const cuda::Stream& stream, const DeltaShape& shape) {
  DeltaNet host = delta_net_of(shape, kRows, kPassages.size(), kPages), device = host;
  const size_t heads = host.value_heads, width = heads * host.value_size;
  DeviceMemory memory;
  std::vector<std::vector<float>> inputs;
  const auto give = [&](const float* DeltaNet::* field, size_t count, float mean = 0) {
    std::vector<float>& values = inputs.emplace_back(widened(normal(count, 1)));
    for (float& value : values) value += mean;
    host.*field = values.data();
    device.*field = memory.upload(values);
  };
  give(&DeltaNet::mixed, size_t(kRows) * host.channels);
  give(&DeltaNet::decays, kRows * heads);
  give(&DeltaNet::strengths, kRows * heads);
  give(&DeltaNet::gates, kRows * width);
  give(&DeltaNet::filter, size_t(host.channels) * host.taps);
  give(&DeltaNet::log_rates, heads, -3);  // so that a state lasts for many steps
  give(&DeltaNet::biases, heads);
  give(&DeltaNet::weight, host.value_size);
  std::vector<float> states = widened(normal(kPages * width * host.key_size, 1));
  std::vector<float> logs = widened(normal(size_t(kPages) * host.log_lines * host.line_width(), 1));
  std::vector<float> out(kRows * width);
  device.passages = memory.upload(kPassages);
  device.states = memory.upload(states);
  device.logs = memory.upload(logs);
  device.out = memory.unwritten<float>(out.size());
  host.passages = kPassages.data();
  host.states = states.data();
  host.logs = logs.data();
  host.out = out.data();

  cuda::delta_net(stream, device);
  delta_net(cpu(), host);
  const float worst = std::max(worst_excess(download(device.out, out.size()), out),
                               worst_excess(download(device.states, states.size()), states));
  std::printf("delta: %d/%d heads of %d by %d: %.2f of the bound\n", shape.key_heads,
              shape.value_heads, shape.key_size, shape.value_size, worst);
  expect(worst <= 1, "DeltaNet's rows or states differ from the CPU's");
  expect(download(device.logs, logs.size()) == logs, "DeltaNet's logs differ from the CPU's");
}

}  // namespace

DeltaNet delta_net_of(const DeltaShape& shape, int rows, int sequences, int pages) {
  DeltaNet net{};
  net.rows = rows;
  net.sequences = sequences;
  net.pages = pages;
  net.key_heads = shape.key_heads;
  net.value_heads = shape.value_heads;
  net.key_size = shape.key_size;
  net.value_size = shape.value_size;
  net.channels = 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size;
  net.taps = shape.taps;
  net.log_lines = shape.taps - 1 + kLogged;
  net.epsilon = 1e-6f;
  return net;
}

// The published sizes, and some that fill no warp.
void check_delta_net(const cuda::Stream& stream) {
  check_shape(stream, {1, 3, 128, 128, 4});
  check_shape(stream, {2, 2, 10, 37, 3});
  check_shape(stream, {2, 4, 64, 16, 1});
}

}  // namespace gemkiln
