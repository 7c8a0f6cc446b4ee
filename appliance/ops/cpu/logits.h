// The tied head: hidden states times the embedding table.
#pragma once

#include "cpu/linear.h"

namespace gemkiln {

// Row-major, as the lookup and the soft embedding want it.
struct Table {
  const void* data;
  bool bf16;
  int tokens;
  int width;
  const void* screen = nullptr;  // the same table, packed in int4
};

// All but the last need a bf16 table. In int4, which needs the screen, and in int8 both sides are
// rounded, in blocks. In bf16 the hidden states are, which needs bf16 dot products and an even
// width.
enum class Arithmetic { kInt4, kInt8, kBf16, kFloat };

// logits[row * stride + token], for the listed rows.
void compute_logits(const Machine& machine, const float* hidden, std::span<const int> rows,
                    const Table& table, Arithmetic arithmetic, float* logits, size_t stride);

// logits[rows][tokens], soft-capped, for so few rows that reading the table is the whole cost.
void stream_logits(const Machine& machine, const float* hidden, int rows, const Table& table,
                   float soft_cap, float* logits);

}  // namespace gemkiln
