// A LoRA adapter's update to a stack of matrices: B (scales * A x), in fp32.
#pragma once

#include "cpu/linear.h"

namespace gemkiln {

// `a` and `b` are the first of a stack, in fp32 or bf16. Each row of the batch has a scale for each
// rank, which is zero where that rank belongs to another kind of row. A rank of 0 changes nothing.
struct LowRank {
  Matrix a;
  Matrix b;
  const float* scales;
  int rank;
};

// One batch's update. It works on runs of at most kRowTile slots that go to the same expert.
class LowRankUpdate {
 public:
  LowRankUpdate(const Kernels& kernels, const LowRank& factors, int slots, Scratch& scratch);

  explicit operator bool() const { return factors_.rank > 0; }

  // Keeps scales * A x for each slot. `inputs` are its x, and `rows` its place in the batch.
  void reduce(size_t expert, int first, int count, const float* const* inputs, int width,
              const int* rows) const;
  // Adds one panel of B times what `reduce` kept to tile[count][kPanel].
  void add(int first, int count, size_t panel, float* tile) const;

 private:
  void multiply(const float* const* inputs, int count, const Matrix& matrix, size_t panel,
                int depth, float* out, size_t out_stride, bool accumulate) const;

  const Kernels& kernels_;
  LowRank factors_;
  size_t stride_;
  float* reduced_;
};

}  // namespace gemkiln
