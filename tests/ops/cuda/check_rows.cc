// The kernels between a layer's products, and the soft embedding, against their formulas in fp64.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "check.h"

namespace gemkiln {
namespace {

using Doubles = std::vector<double>;
using Values = std::vector<Bf16>;
constexpr float kEpsilon = 1e-6f;

// One rounding to bf16, and `slack` beside it.
void compare(const char* what, const Bf16* on_device, const Doubles& due, double slack = 1e-5) {
  const Values found = download(on_device, due.size());
  float worst = 0;
  for (size_t i = 0; i < due.size(); ++i) {
    const float bound = 1.02 * kBf16Error * std::abs(due[i]) + slack;
    worst = std::max(worst, excess(to_float(found[i]), due[i], bound));
  }
  std::printf("rows, %s: %.2f of the error bound\n", what, worst);
  expect(worst <= 1, std::string(what) + " differs from its formula");
}

// Each run of `size` values, normed and times `weight` if there is one.
Doubles normed(const Values& values, int size, const Values& weight = {}) {
  Doubles out(values.size());
  for (size_t first = 0; first < values.size(); first += size) {
    double squares = 0;
    for (int i = 0; i < size; ++i) squares += std::pow(to_float(values[first + i]), 2);
    for (int i = 0; i < size; ++i) {
      out[first + i] = to_float(values[first + i]) / std::sqrt(squares / size + kEpsilon) *
                       (weight.empty() ? 1 : to_float(weight[i]));
    }
  }
  return out;
}

void check_add_norm(const cuda::Stream& stream, int width, const std::vector<int32_t>& kinds) {
  const int rows = 3;
  const Values residual = normal(rows * width, 2), update = normal(rows * width, 30);
  const Values weight = normal(width, 1), next_weight = normal(width, 1), scalars = normal(3, 1);
  DeviceMemory memory;
  const cuda::AddNorm n{rows,
                        width,
                        memory.upload(residual),
                        memory.upload(update),
                        memory.upload(weight),
                        memory.upload(next_weight),
                        memory.upload(scalars),
                        memory.upload(kinds),
                        3,
                        int(kinds.size()),
                        kEpsilon,
                        memory.unwritten<Bf16>(rows * width),
                        memory.unwritten<Bf16>(rows * width)};
  cuda::add_norm(stream, n);
  Doubles due = normed(update, width, weight);
  for (size_t i = 0; i < due.size(); ++i) {
    const size_t kind = kinds[i / width % kinds.size()];
    due[i] = (due[i] + to_float(residual[i])) * (kind < 3 ? to_float(scalars[kind]) : NAN);
  }
  compare("a residual sum", n.sum, due);
  compare("its norm", n.normed, normed(download(n.sum, due.size()), width, next_weight));
}

void check_heads(const cuda::Stream& stream, int heads, int kv_heads, int size, int pairs) {
  const int rows = 3;
  const Values cosines = normal(rows * size / 2, 1), sines = normal(rows * size / 2, 1);
  DeviceMemory memory;
  std::vector<Doubles> due;
  const auto prepare = [&](int count, bool turns) {
    const Values from = normal(rows * count * size, 5), weight = normal(turns * size, 1);
    const Doubles plain = due.emplace_back(normed(from, size, weight));
    for (size_t at = 0; turns && at < plain.size(); ++at) {
      const int i = at % size, is_second = i / pairs % 2;
      const size_t angle = at / (count * size) * size / 2 + i / (2 * pairs) * pairs + i % pairs;
      const double other = is_second ? plain[at - pairs] : -plain[at + pairs];
      due.back()[at] = plain[at] * to_float(cosines[angle]) + other * to_float(sines[angle]);
    }
    return cuda::HeadTensors{memory.upload(from), memory.upload(weight),
                             memory.unwritten<Bf16>(from.size())};
  };
  const cuda::NormHeads h{rows,
                          heads,
                          kv_heads,
                          size,
                          pairs,
                          prepare(heads, true),
                          prepare(kv_heads, true),
                          prepare(kv_heads, false),
                          memory.upload(cosines),
                          memory.upload(sines),
                          kEpsilon};
  cuda::norm_heads(stream, h);
  compare("queries", h.queries.to, due[0]);
  compare("keys", h.keys.to, due[1]);
  compare("values", h.values.to, due[2]);
}

void check_gate(const cuda::Stream& stream) {
  Values gate = normal(777, 4);
  gate[0] = round_to<Bf16>(-300.f), gate[1] = round_to<Bf16>(300.f);
  const Values up = normal(gate.size(), 1);
  DeviceMemory memory;
  const cuda::GatedGelu g{gate.size(), memory.upload(gate), memory.upload(up),
                          memory.unwritten<Bf16>(gate.size())};
  cuda::gated_gelu(stream, g);
  Doubles due;
  for (size_t i = 0; i < gate.size(); ++i) {
    const double x = to_float(gate[i]), inner = std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
    due.push_back(x / 2 * (1 + std::tanh(inner)) * to_float(up[i]));
  }
  compare("a gate", g.out, due, 1e-9);
}

// The first row is full of ties, and the last is NaN.
void check_route(const cuda::Stream& stream, int experts, int chosen) {
  const int rows = 10;
  std::vector<float> logits = widened(normal(rows * experts, 3));
  for (int i = 0; i < experts; ++i) logits[i] = i % 3, logits[(rows - 1) * experts + i] = NAN;
  DeviceMemory memory;
  const cuda::Route r{rows,
                      experts,
                      chosen,
                      memory.upload(logits),
                      -1e4f,
                      memory.unwritten<Bf16>(logits.size()),
                      memory.unwritten<int32_t>(rows * chosen)};
  cuda::route(stream, r);
  Doubles due(logits.size(), r.passed_over);
  std::vector<int32_t> routes(rows * chosen), order(experts);
  for (int row = 0; row < rows - 1; ++row) {
    const float* own = &logits[row * experts];
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return own[a] > own[b]; });
    std::copy_n(order.begin(), chosen, &routes[row * chosen]);
    for (int i = 0; i < experts; ++i) {
      if (own[i] >= own[order[chosen - 1]]) due[row * experts + i] = own[i] - own[order[0]];
    }
  }
  expect(download(r.routes, routes.size()) == routes, "other experts were chosen");
  compare("router logits", r.kept, due);
}

// Rows are peaked on tokens of their own, by `spread`. The table's entries are 1 or -1, so no entry
// of the result may be off by more than the mass that can be dropped. Its last token is NaN and has
// no probability: reading it would show.
void check_soft_embedding(const cuda::Stream& stream, int rows, int tokens, int width,
                          float spread) {
  constexpr float kDroppedMass = 0x1p-10f;
  Values probabilities, table = normal(size_t(tokens) * width, 1);
  for (Bf16& entry : table) entry = round_to<Bf16>(std::copysign(1.f, to_float(entry)));
  for (int token = 0; token < tokens; ++token) table[token * width] = round_to<Bf16>(1.f);
  std::fill_n(table.end() - width, width, round_to<Bf16>(NAN));
  Doubles due(rows * width);
  for (int row = 0; row < rows; ++row) {
    Doubles weights;
    for (const Bf16 logit : normal(tokens - 1, spread))
      weights.push_back(std::exp(to_float(logit)));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.);
    for (int token = 0; token < tokens - 1; ++token) {
      const double share =
          to_float(probabilities.emplace_back(round_to<Bf16>(weights[token] / total)));
      for (int i = 0; i < width; ++i)
        due[row * width + i] += share * to_float(table[token * width + i]);
    }
    probabilities.emplace_back();
  }
  DeviceMemory memory;
  const cuda::SoftEmbedding s{rows,
                              tokens,
                              width,
                              memory.upload(probabilities),
                              memory.upload(table),
                              kDroppedMass,
                              memory.unwritten<Bf16>(due.size())};
  cuda::embed_softly(stream, s, [&](size_t bytes) { return memory.unwritten<uint8_t>(bytes); });
  compare("a soft embedding", s.out, due, kDroppedMass);
}

}  // namespace

void check_rows(const cuda::Stream& stream) {
  check_add_norm(stream, 2816, {2, 0, 1});
  check_add_norm(stream, 53, {1});
  check_add_norm(stream, 300, {0, 3, -1});
  check_heads(stream, 4, 2, 256, 128);
  check_heads(stream, 3, 1, 10, 5);
  check_heads(stream, 2, 2, 72, 18);
  check_gate(stream);
  check_route(stream, 128, 8);
  check_route(stream, 5, 5);
  check_soft_embedding(stream, 3, 5000, 136, 8);
  check_soft_embedding(stream, 70, 700, 53, 3);
  check_soft_embedding(stream, 2, 1100, 8, 0.1f);
}

}  // namespace gemkiln
