// AVX-512 with bf16 dot products, which double the speed of the head.
#include "simd/tiling.h"
#include "simd/x86_intrinsics.h"

namespace gemkiln {
namespace {

template <int Rows>
void pairs_tile(const Bf16* rows, size_t stride, const Bf16* panel, int depth, float* out) {
  __m512 sums[Rows][2] = {};
  for (int i = 0; i < depth; i += 2, panel += 2 * kPanel) {
    const auto left = (__m512bh)_mm512_loadu_si512(panel);
    const auto right = (__m512bh)_mm512_loadu_si512(panel + kPanel);
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      int32_t pair;
      __builtin_memcpy(&pair, rows + r * stride + i, sizeof pair);
      const auto pairs = (__m512bh)_mm512_set1_epi32(pair);
      sums[r][0] = _mm512_dpbf16_ps(sums[r][0], left, pairs);
      sums[r][1] = _mm512_dpbf16_ps(sums[r][1], right, pairs);
    }
  }
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    _mm512_storeu_ps(out + r * kPanel, sums[r][0]);
    _mm512_storeu_ps(out + r * kPanel + 16, sums[r][1]);
  }
}

void product_pairs(const Bf16* rows, size_t stride, int count, const Bf16* panel, int depth,
                   float* out) {
  for_each_tile<8>(count, [&](auto height, int first) {
    pairs_tile<height.rows>(rows + first * stride, stride, panel, depth, out + first * kPanel);
  });
}

}  // namespace

Kernels avx512_bf16_kernels() {
  Kernels kernels = avx512_kernels();
  kernels.name = "avx512-bf16";
  kernels.product_pairs = product_pairs;
  return kernels;
}

}  // namespace gemkiln
