#include "cpu/delta_net.h"

#include <cmath>
#include <stdexcept>
#include <vector>

namespace gemkiln {
namespace {

struct Line {
  const float *mixed, *decays, *strengths;
};

// The inputs of each step, after those that the first step's convolution looks back on.
std::vector<Line> lines_of(const DeltaNet& net, const Passage& passage, const float* zeros) {
  std::vector<Line> lines;
  for (int i = 0; i < net.taps - 1 + passage.kept; ++i) {
    const float* line =
        passage.source < 0
            ? zeros
            : net.logs + (size_t(passage.source) * net.log_lines + i) * net.line_width();
    lines.push_back({line, line + net.channels, line + net.channels + net.value_heads});
  }
  for (size_t row = passage.first_row; row < size_t(passage.first_row + passage.rows); ++row) {
    lines.push_back({net.mixed + row * net.channels, net.decays + row * net.value_heads,
                     net.strengths + row * net.value_heads});
  }
  return lines;
}

void normalise(float* head, int size, float length) {
  float squares = 0;
  for (int i = 0; i < size; ++i) squares += head[i] * head[i];
  const float factor = length / std::sqrt(squares + kLengthEpsilon);
  for (int i = 0; i < size; ++i) head[i] *= factor;
}

// One step's queries, keys and values, from the `taps` lines that end with its own.
void convolve(const Kernels& kernels, const DeltaNet& net, const Line* lines, const float* ones,
              float* out) {
  for (int channel = 0; channel < net.channels; ++channel) {
    float sum = 0;
    for (int tap = 0; tap < net.taps; ++tap) {
      sum += net.filter[channel * net.taps + tap] * lines[tap].mixed[channel];
    }
    out[channel] = sum;
  }
  kernels.swiglu(out, ones, net.channels);
  for (int head = 0; head < 2 * net.key_heads; ++head) {
    const float length = head < net.key_heads ? 1 / std::sqrt(float(net.key_size)) : 1;
    normalise(out + head * net.key_size, net.key_size, length);
  }
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

DeltaStep step_of(const DeltaNet& net, int head, const Line& line, const float* convolved) {
  const int key_width = net.key_heads * net.key_size;
  const float* query = convolved + head / (net.value_heads / net.key_heads) * net.key_size;
  const float rate = std::exp(net.log_rates[head]);
  return {.query = query,
          .key = query + key_width,
          .value = convolved + 2 * key_width + head * net.value_size,
          .decay = std::exp(-rate * softplus(line.decays[head] + net.biases[head])),
          .strength = 1 / (1 + std::exp(-line.strengths[head])),
          .key_size = net.key_size,
          .value_size = net.value_size};
}

void run_head(const Kernels& kernels, const DeltaNet& net, const Passage& passage, int head,
              const Line* steps, const float* convolved) {
  const size_t size = net.value_size, area = net.key_size * size;
  thread_local Scratch scratch;
  float* state = scratch.take<float>(area + 2 * size);
  float *read = state + area, *normed = read + size;
  const auto page = [&](size_t index) {
    return net.states + (index * net.value_heads + head) * area;
  };
  if (passage.source < 0) {
    std::fill_n(state, area, 0.0f);
  } else {
    std::copy_n(page(passage.source), area, state);
  }
  const int count = passage.kept + passage.rows;
  for (int step = 0;; ++step) {
    if (step == count - passage.logged) std::copy_n(state, area, page(passage.target));
    if (step == count) return;
    const float* inputs = convolved + size_t(step) * net.channels;
    kernels.delta_step(step_of(net, head, steps[step], inputs), state, read);
    if (step < passage.kept) continue;
    const size_t row = passage.first_row + step - passage.kept;
    const size_t at = (row * net.value_heads + head) * size;
    kernels.rms_norm(read, net.weight, size, net.epsilon, normed);
    std::copy_n(net.gates + at, size, net.out + at);
    kernels.swiglu(net.out + at, normed, size);
  }
}

void write_log(const DeltaNet& net, const Passage& passage, const std::vector<Line>& lines) {
  float* to = net.logs + size_t(passage.target) * net.log_lines * net.line_width();
  for (auto line = lines.end() - (net.taps - 1 + passage.logged); line != lines.end(); ++line) {
    to = std::copy_n(line->mixed, net.channels, to);
    to = std::copy_n(line->decays, net.value_heads, to);
    to = std::copy_n(line->strengths, net.value_heads, to);
  }
}

}  // namespace

void delta_net(const Machine& machine, const DeltaNet& net) {
  const std::vector<float> zeros(net.line_width()), ones(net.channels, 1.0f);
  for (int sequence = 0; sequence < net.sequences; ++sequence) {
    const Passage& passage = net.passages[sequence];
    if (!passage.rows) continue;
    if (!net.fits(passage)) throw std::invalid_argument("a passage lies outside its rows or pages");
    const std::vector<Line> lines = lines_of(net, passage, zeros.data());
    const int steps = passage.kept + passage.rows;
    thread_local Scratch scratch;
    float* convolved = scratch.take<float>(size_t(steps) * net.channels);
    machine.for_rows(steps, [&](size_t begin, size_t end) {
      for (size_t step = begin; step < end; ++step) {
        convolve(machine.kernels, net, &lines[step], ones.data(), convolved + step * net.channels);
      }
    });
    machine.parallel(net.value_heads, [&](int head) {
      run_head(machine.kernels, net, passage, head, &lines[net.taps - 1], convolved);
    });
    write_log(net, passage, lines);
  }
}

}  // namespace gemkiln
