// AVX-512 with VNNI.
#include "simd/tiling.h"
#include "simd/x86_intrinsics.h"

namespace gemkiln {
namespace {

using Vec = __m512;
constexpr int kLanes = 16;
constexpr int kFloatRows = 8, kFloatVectors = 2, kQuantizedRows = 6;

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline float sum_lanes(Vec x) { return _mm512_reduce_add_ps(x); }
inline float max_lanes(Vec x) { return _mm512_reduce_max_ps(x); }
inline uint32_t lanes_reaching(Vec x, Vec floor) {
  return _mm512_cmp_ps_mask(x, floor, _CMP_GE_OQ);
}

inline Vec load(const Bf16* x) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(x));
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

inline void store_low_bytes(int8_t* out, const Vec (&x)[2]) {
  auto* halves = reinterpret_cast<__m128i*>(out);
  _mm_storeu_si128(halves, _mm512_cvtepi32_epi8((__m512i)x[0]));
  _mm_storeu_si128(halves + 1, _mm512_cvtepi32_epi8((__m512i)x[1]));
}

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
    advance(prefetch);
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
    const Vec scales[2] = {load(panel[b].scales), load(panel[b].scales + kLanes)};
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec scale = splat(rows[r][b].scale);
      sums[r][0] = fma(_mm512_cvtepi32_ps(dots[r][0]), scales[0] * scale, sums[r][0]);
      sums[r][1] = fma(_mm512_cvtepi32_ps(dots[r][1]), scales[1] * scale, sums[r][1]);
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
