// From hidden states to each row's entropy, argmax, drawn token and soft embedding.
#pragma once

#include "cpu/logits.h"

namespace gemkiln {

// One entry per row.
struct SampleSettings {
  const float* temperature;       // for the entropy and the soft embedding
  const float* draw_temperature;  // 0 takes the argmax
  const int32_t* top_k;           // 0 for no limit
  const float* top_p;
  const uint64_t* counters;   // the first of the random numbers that the draw uses
  const float* dropped_mass;  // the most that the soft embedding may leave out; 1 skips it
};

struct SampleResults {
  int32_t* argmax;
  int32_t* drawn;
  float* entropy;
  float* soft_embedding;  // [rows][width]
};

// A `soft_cap` of 0 leaves the logits as they are. Without `allow_bf16`, no shortcut rounds
// anything.
void sample(const Machine& machine, const float* hidden, int rows, const Table& table,
            float soft_cap, bool allow_bf16, const SampleSettings& settings,
            const SampleResults& results);

}  // namespace gemkiln
