// Draws a token from a row of logits, with counter-based noise.
#pragma once

#include <bit>
#include <vector>

#include "cpu/machine.h"

namespace gemkiln {

// A draw picks one of these blocks of the vocabulary by its mass, then a token within it.
inline constexpr int kDrawBlock = 512;

// Unnormalised probabilities, 1 for the likeliest token.
struct Weights {
  float* values;
  int count;
  std::vector<float> blocks;  // the mass of each kDrawBlock
  double total = 0;
  double entropy = 0;

  int block_size(int block) const { return std::min(kDrawBlock, count - block * kDrawBlock); }
};

struct Shaping {
  float temperature;
  int top_k;  // 0 for no limit
  float top_p;
};

// One entry per row.
struct DrawSettings {
  const float* temperature;  // 0 takes the argmax
  const int32_t* top_k;
  const float* top_p;
  const uint64_t* counters;  // the first of the random numbers that the draw uses
  const int32_t* allowed;    // [rows][tokens / 32], a bit for each token; or null for all

  DrawSettings from(size_t row, int tokens) const {
    return {temperature + row, top_k + row, top_p + row, counters + row,
            allowed ? allowed + row * divide_up(tokens, 32) : nullptr};
  }
};

// `out` gets the logits, with minus infinity for the tokens that are not allowed.
void forbid(const float* logits, int tokens, const int32_t* allowed, float* out);

// With NaN nothing is found, and the first token stands in.
int find_peak(const Kernels& kernels, const float* logits, int count, float peak);

Weights exponentiate(const Kernels& kernels, const float* logits, int count, float peak,
                     float temperature, float* out);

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

int draw(const Weights& weights, uint64_t counter);
int draw_shaped(const Kernels& kernels, const float* logits, int count, float peak,
                const Shaping& shaping, uint64_t counter);
void draw_rows(const Machine& machine, const float* logits, int rows, int tokens,
               const DrawSettings& settings, int32_t* drawn);

}  // namespace gemkiln
