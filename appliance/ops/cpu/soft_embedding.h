// The expected embedding under each row's distribution.
#pragma once

#include <vector>

#include "cpu/logits.h"

namespace gemkiln {

struct Mixture {
  std::vector<int32_t> tokens;  // ascending
  const float* weights;         // one per token
  float total;                  // what the weights are divided by
  bool dense;                   // it has every token, and lists none
};

// out[row] = sum(weight * table[token]) / total. `in_pairs` rounds dense weights to bf16.
void mix_embeddings(const Machine& machine, const Table& table, const Mixture* mixtures, int rows,
                    bool in_pairs, float* out);

}  // namespace gemkiln
