// AVX-512 with VNNI.
#include "simd/avx512_vectors.h"

namespace gemkiln {
namespace {

constexpr int kFloatRows = 8, kFloatVectors = 2, kQuantizedRows = 6;

// Written as assembly because GCC copies the accumulator around each use of the intrinsic.
inline void add_dot(__m512i& sum, __m512i weights, __m512i codes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
}

template <int Bits, int Rows>
void quantized_tile(const ActivationBlock* const* rows, const WeightBlock<Bits>* panel, int blocks,
                    float* out, Prefetch prefetch) {
  const __m512i nibble = _mm512_set1_epi8(15);
  Vec sums[Rows][2] = {};
  for (int b = 0; b < blocks; ++b) {
    prefetch.advance();
    __m512i dots[Rows][2];
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = _mm512_set1_epi32(rows[r][b].bias);
    GEMKILN_UNROLL
    for (int group = 0; group < kBlock / 4; ++group) {
      __m512i left = _mm512_loadu_si512(panel[b].codes[group]), right;
      if constexpr (Bits == 4) {
        right = _mm512_srli_epi16(left, 4) & nibble;
        left &= nibble;
      } else {
        right = _mm512_loadu_si512(panel[b].codes[group] + 64);
      }
      GEMKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const __m512i codes = _mm512_set1_epi32(four_codes(rows[r][b], group));
        add_dot(dots[r][0], left, codes);
        add_dot(dots[r][1], right, codes);
      }
    }
    const Scales left(load(panel[b].scales)), right(load(panel[b].scales + kLanes));
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      sums[r][0] = left.add(sums[r][0], dots[r][0], splat(rows[r][b].scale));
      sums[r][1] = right.add(sums[r][1], dots[r][1], splat(rows[r][b].scale));
    }
  }
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    _mm512_storeu_ps(out + r * kPanel, sums[r][0]);
    _mm512_storeu_ps(out + r * kPanel + kLanes, sums[r][1]);
  }
}

}  // namespace
}  // namespace gemkiln

#include "simd/vector_kernels.h"

gemkiln::Kernels gemkiln::avx512_kernels() { return vector_kernels("avx512"); }
