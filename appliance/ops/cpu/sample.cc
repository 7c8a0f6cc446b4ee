#include "cpu/sample.h"

#include <cmath>
#include <vector>

#include "cpu/draw.h"
#include "cpu/soft_embedding.h"

namespace gemkiln {
namespace {

// Bounds the logits that are held at once: 268 MB with a vocabulary of 262,144.
constexpr int kRowsAtOnce = 256;
// The soft embedding always keeps tokens within e^-10 of the likeliest.
constexpr float kAlwaysKept = 4.54e-5f;

// Moves the kept weights to the front of their array.
void keep_likely(const Kernels& kernels, const Weights& weights, float dropped_mass,
                 Mixture& mixture) {
  mixture.tokens.clear();
  mixture.weights = weights.values;
  mixture.total = weights.total;
  if (dropped_mass >= 1 || std::isnan(weights.total)) return;
  const float spare = dropped_mass * weights.total;
  const float threshold =
      highest_threshold(kernels, weights, spare / weights.count, kAlwaysKept, spare > 0 ? 5 : 0,
                        [&](Tail tail) { return tail.mass <= spare; });
  const float floor = std::min(threshold, kAlwaysKept);
  thread_local Scratch scratch;
  int32_t* tokens = scratch.take<int32_t>(weights.count);
  int kept = 0;
  for (int token = 0; token < weights.count; ++token) {
    const float weight = weights.values[token];
    weights.values[kept] = weight;
    tokens[kept] = token;
    kept += weight >= floor;
  }
  mixture.tokens.assign(tokens, tokens + kept);
}

void sample_row(const Kernels& kernels, float* logits, int count, const SampleSettings& settings,
                int row, const SampleResults& results, Mixture& mixture) {
  const float peak = kernels.max(logits, count);
  const float temperature = settings.temperature[row];
  const bool greedy = settings.draw_temperature[row] == 0;
  const bool plain = settings.draw_temperature[row] == temperature && settings.top_k[row] == 0 &&
                     settings.top_p[row] >= 1;
  results.argmax[row] = results.drawn[row] = find_peak(logits, count, peak);
  if (!greedy && !plain) {
    const Shaping shaping{settings.draw_temperature[row], settings.top_k[row], settings.top_p[row]};
    results.drawn[row] = draw_shaped(kernels, logits, count, peak, shaping, settings.counters[row]);
  }
  const Weights weights = exponentiate(kernels, logits, count, peak, temperature, logits);
  if (!greedy && plain) results.drawn[row] = draw(weights, settings.counters[row]);
  results.entropy[row] = weights.entropy;
  keep_likely(kernels, weights, settings.dropped_mass[row], mixture);
}

}  // namespace

void sample(const Machine& machine, const float* hidden, int rows, const Table& table,
            float soft_cap, bool allow_bf16, const SampleSettings& settings,
            const SampleResults& results) {
  // The extra cache line keeps rows from falling on the same cache sets.
  const size_t stride = round_up(table.tokens, 16) + 16;
  thread_local Scratch scratch;
  float* logits = scratch.take<float>(std::min(rows, kRowsAtOnce) * stride);
  std::vector<Mixture> mixtures(std::min(rows, kRowsAtOnce));
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int count = std::min(kRowsAtOnce, rows - first);
    const size_t offset = size_t(first) * table.width;
    compute_logits(machine, hidden + offset, count, table, allow_bf16, logits, stride);
    machine.parallel(count, [&](int i) {
      float* row = logits + i * stride;
      if (soft_cap > 0) machine.kernels.soft_cap(row, table.tokens, soft_cap);
      sample_row(machine.kernels, row, table.tokens, settings, first + i, results, mixtures[i]);
    });
    mix_embeddings(machine, table, mixtures.data(), count, results.soft_embedding + offset);
  }
}

}  // namespace gemkiln
