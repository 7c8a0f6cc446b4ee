#include "cpu/low_rank.h"

namespace gemkiln {

LowRankUpdate::LowRankUpdate(const Kernels& kernels, const LowRank& factors, int slots,
                             Scratch& scratch)
    : kernels_(kernels),
      factors_(factors),
      stride_(round_up(factors.rank, kPanel)),
      reduced_(scratch.take<float>(slots * stride_)) {}

void LowRankUpdate::reduce(size_t expert, int first, int count, const float* const* inputs,
                           int width, const int* rows) const {
  const int panels = factors_.a.panels, rank = factors_.rank;
  float* reduced = reduced_ + first * stride_;
  for (int panel = 0; panel < panels; ++panel) {
    multiply(inputs, count, factors_.a, expert * panels + panel, width, reduced + panel * kPanel,
             stride_, false);
  }
  for (int i = 0; i < count; ++i) {
    const float* scales = factors_.scales + size_t(rows[i]) * rank;
    for (int r = 0; r < rank; ++r) reduced[i * stride_ + r] *= scales[r];
  }
}

void LowRankUpdate::add(int first, int count, size_t panel, float* tile) const {
  if (!*this) return;
  const float* inputs[kRowTile];
  for (int i = 0; i < count; ++i) inputs[i] = reduced_ + (first + i) * stride_;
  multiply(inputs, count, factors_.b, panel, factors_.rank, tile, kPanel, true);
}

void LowRankUpdate::multiply(const float* const* inputs, int count, const Matrix& matrix,
                             size_t panel, int depth, float* out, size_t out_stride,
                             bool accumulate) const {
  const void* weights = matrix.panel(panel);
  if (matrix.format == Format::kBf16) {
    kernels_.product_bf16(inputs, count, static_cast<const Bf16*>(weights), kPanel, depth, out,
                          out_stride, accumulate);
  } else {
    kernels_.product_f32(inputs, count, static_cast<const float*>(weights), kPanel, depth, out,
                         out_stride, accumulate);
  }
}

}  // namespace gemkiln
