// The tied head: hidden states times the embedding table.
#pragma once

#include "cpu/machine.h"

namespace gemkiln {

// Row-major, as the lookup and the soft embedding want it.
struct Table {
  const void* data;
  bool bf16;
  int tokens;
  int width;
};

// logits[row * stride + token]. With `allow_bf16`, hidden states are rounded to bf16 on a
// processor that multiplies such numbers faster.
void compute_logits(const Machine& machine, const float* hidden, int rows, const Table& table,
                    bool allow_bf16, float* logits, size_t stride);

// logits[rows][tokens], soft-capped, for so few rows that reading the table is the whole cost.
void stream_logits(const Machine& machine, const float* hidden, int rows, const Table& table,
                   float soft_cap, float* logits);

}  // namespace gemkiln
