#include "cpu/draw.h"

#include <cfloat>
#include <cmath>

#include "cpu/noise.h"

namespace gemkiln {
namespace {

// At least `count` weights reach this, since a block's largest is no less than its mean.
float reached_by(const Weights& weights, size_t count) {
  if (count > weights.blocks.size() || std::isnan(weights.total)) return 0;
  std::vector<float> masses = weights.blocks;
  std::ranges::nth_element(masses, masses.end() - count);
  return *(masses.end() - count) / (2 * kDrawBlock);
}

// The search for a threshold passes 31 times over these, which are usually few.
Weights from_floor(const Kernels& kernels, const Weights& weights, float floor) {
  thread_local Scratch scratch, token_scratch;
  int32_t* tokens = token_scratch.take<int32_t>(weights.count);
  const int count = kernels.select(weights.values, weights.count, floor, tokens);
  float* kept = scratch.take<float>(weights.count);
  for (int i = 0; i < count; ++i) kept[i] = weights.values[tokens[i]];
  return {kept, count, {}};
}

template <typename Allowed>
void drop_tail(const Kernels& kernels, Weights& weights, const Weights& candidates,
               const Allowed& allowed) {
  const float threshold = highest_threshold(kernels, candidates, 0, 1, 31, allowed);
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

}  // namespace

void forbid(const float* logits, int tokens, const int32_t* allowed, float* out) {
  for (int token = 0; token < tokens; ++token) {
    out[token] = allowed[token / 32] >> token % 32 & 1 ? logits[token] : -INFINITY;
  }
}

int find_peak(const Kernels& kernels, const float* logits, int count, float peak) {
  int32_t places[kDrawBlock];
  for (int at = 0; at < count; at += kDrawBlock) {
    if (kernels.select(logits + at, std::min(kDrawBlock, count - at), peak, places)) {
      return at + places[0];
    }
  }
  return 0;
}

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

int draw(const Weights& weights, uint64_t counter) {
  const int block = race(weights.blocks.data(), weights.blocks.size(), counter + kDrawBlock);
  const int first = block * kDrawBlock;
  return first + race(weights.values + first, weights.block_size(block), counter);
}

int draw_shaped(const Kernels& kernels, const float* logits, int count, float peak,
                const Shaping& shaping, uint64_t counter) {
  thread_local Scratch scratch;
  Weights weights =
      exponentiate(kernels, logits, count, peak, shaping.temperature, scratch.take<float>(count));
  if (shaping.top_k > 0 && shaping.top_k < count) {
    const Weights likely = from_floor(kernels, weights, reached_by(weights, shaping.top_k));
    drop_tail(kernels, weights, likely,
              [&](Tail tail) { return tail.count <= likely.count - shaping.top_k; });
  }
  if (shaping.top_p < 1) {
    const double spare = (1.0 - shaping.top_p) * weights.total;
    drop_tail(kernels, weights, from_floor(kernels, weights, FLT_MIN),
              [&](Tail tail) { return tail.mass <= spare; });
  }
  return draw(weights, counter);
}

void draw_rows(const Machine& machine, const float* logits, int rows, int tokens,
               const DrawSettings& settings, int32_t* drawn) {
  machine.parallel(rows, [&](size_t row) {
    const float* own = logits + row * tokens;
    if (settings.allowed) {
      thread_local Scratch scratch;
      float* kept = scratch.take<float>(tokens);
      forbid(own, tokens, settings.from(row, tokens).allowed, kept);
      own = kept;
    }
    const float peak = machine.kernels.max(own, tokens);
    const Shaping shaping{settings.temperature[row], settings.top_k[row], settings.top_p[row]};
    drawn[row] = shaping.temperature == 0 ? find_peak(machine.kernels, own, tokens, peak)
                                          : draw_shaped(machine.kernels, own, tokens, peak, shaping,
                                                        settings.counters[row]);
  });
}

}  // namespace gemkiln
