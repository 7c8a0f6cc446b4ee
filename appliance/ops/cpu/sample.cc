#include "cpu/sample.h"

#include <bit>
#include <cmath>
#include <vector>

#include "cpu/noise.h"
#include "cpu/soft_embedding.h"

namespace gemkiln {
namespace {

// Bounds the logits that are held at once: 268 MB with a vocabulary of 262,144.
constexpr int kRowsAtOnce = 256;
// The soft embedding always keeps tokens within e^-10 of the likeliest.
constexpr float kAlwaysKept = 4.54e-5f;

// Unnormalised probabilities, 1 for the likeliest token.
struct Weights {
  float* values;
  int count;
  std::vector<float> blocks;  // the mass of each kDrawBlock
  double total = 0;
  double entropy = 0;

  int block_size(int block) const { return std::min(kDrawBlock, count - block * kDrawBlock); }
};

Weights exponentiate(const Kernels& kernels, const float* logits, int count, float peak,
                     float temperature, float* out) {
  Weights weights{out, count, std::vector<float>(divide_up(count, kDrawBlock))};
  const float factor = 1 / std::max(temperature, 1e-30f);
  double exponents = 0;
  for (size_t block = 0; block < weights.blocks.size(); ++block) {
    const size_t at = block * kDrawBlock;
    const ExpSums sums =
        kernels.exp(logits + at, weights.block_size(block), peak, factor, out + at);
    weights.total += weights.blocks[block] = sums.weights;
    exponents += sums.exponents;
  }
  weights.entropy = std::log(weights.total) - exponents / weights.total;
  return weights;
}

// The highest threshold in [low, high] whose tail is allowed, given that that of `low` is.
// Positive floats are ordered like their bits, so 30 rounds are exact and fewer err low.
template <typename Allowed>
float highest_threshold(const Kernels& kernels, const Weights& weights, float low, float high,
                        int rounds, const Allowed& allowed) {
  uint32_t good = std::bit_cast<uint32_t>(low), bad = std::bit_cast<uint32_t>(high) + 1;
  for (; rounds > 0 && good + 1 < bad; --rounds) {
    const uint32_t middle = good + (bad - good) / 2;
    const Tail tail = kernels.below(weights.values, weights.count, std::bit_cast<float>(middle));
    (allowed(tail) ? good : bad) = middle;
  }
  return std::bit_cast<float>(good);
}

template <typename Allowed>
void drop_tail(const Kernels& kernels, Weights& weights, const Allowed& allowed) {
  const float threshold = highest_threshold(kernels, weights, 0, 1, 31, allowed);
  weights.total = 0;
  for (size_t block = 0; block < weights.blocks.size(); ++block) {
    float* values = weights.values + block * kDrawBlock;
    const int size = weights.block_size(block);
    for (int i = 0; i < size; ++i) values[i] = values[i] < threshold ? 0 : values[i];
    weights.total += weights.blocks[block] = kernels.below(values, size, INFINITY).mass;
  }
}

// An exponential race, which is the Gumbel-max draw: entry i wins in proportion to its weight,
// and two similar distributions with the same counter mostly pick the same winner.
int race(const float* weights, int count, uint64_t counter) {
  int winner = 0;
  double best = 0;
  for (int i = 0; i < count; ++i) {
    const double uniform = (random_bits(counter + i) + 0.5) * 0x1p-32;
    if (weights[i] <= best * uniform) continue;  // the waiting time is never below `uniform`
    const double speed = weights[i] / -std::log1p(-uniform);
    if (speed > best) best = speed, winner = i;
  }
  return winner;
}

int draw(const Weights& weights, uint64_t counter) {
  const int block = race(weights.blocks.data(), weights.blocks.size(), counter + kDrawBlock);
  const int first = block * kDrawBlock;
  return first + race(weights.values + first, weights.block_size(block), counter);
}

int draw_shaped(const Kernels& kernels, const float* logits, int count, float peak,
                const SampleSettings& settings, int row) {
  thread_local Scratch scratch;
  Weights weights = exponentiate(kernels, logits, count, peak, settings.draw_temperature[row],
                                 scratch.take<float>(count));
  const int top_k = settings.top_k[row];
  if (top_k > 0 && top_k < count) {
    drop_tail(kernels, weights, [&](Tail tail) { return tail.count <= count - top_k; });
  }
  if (settings.top_p[row] < 1) {
    const double spare = (1.0 - settings.top_p[row]) * weights.total;
    drop_tail(kernels, weights, [&](Tail tail) { return tail.mass <= spare; });
  }
  return draw(weights, settings.counters[row]);
}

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
  // With NaN nothing is found; the entropy then reports the fault.
  const int argmax = (std::find(logits, logits + count, peak) - logits) % count;
  const float temperature = settings.temperature[row];
  const bool greedy = settings.draw_temperature[row] == 0;
  const bool plain = settings.draw_temperature[row] == temperature && settings.top_k[row] == 0 &&
                     settings.top_p[row] >= 1;
  results.argmax[row] = results.drawn[row] = argmax;
  if (!greedy && !plain)
    results.drawn[row] = draw_shaped(kernels, logits, count, peak, settings, row);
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
