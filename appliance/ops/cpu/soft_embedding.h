// The expected embedding under each row's distribution, from its likely tokens alone.
#pragma once

#include <vector>

#include "cpu/logits.h"

namespace gemkiln {

struct Mixture {
  std::vector<int32_t> tokens;  // ascending
  const float* weights;         // one per token
  float total;                  // what the weights are divided by
};

// out[row] = sum(weight * table[token]) / total.
void mix_embeddings(const Machine& machine, const Table& table, const Mixture* mixtures, int rows,
                    float* out);

}  // namespace gemkiln
