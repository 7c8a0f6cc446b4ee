// AVX2 with FMA.
#include "simd/tiling.h"
#include "simd/x86_intrinsics.h"

namespace gemkiln {
namespace {

using Vec = __m256;
constexpr int kLanes = 8;
constexpr int kFloatRows = 6, kFloatVectors = 2, kQuantizedRows = 4;

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline float sum_lanes(Vec x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

inline float max_lanes(Vec x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return half[0] > half[1] ? half[0] : half[1];
}

inline Vec load(const Bf16* x) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

inline __m256i load_codes(const uint8_t* codes) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
}

inline __m256i widen_pairs(__m256i x) { return _mm256_madd_epi16(x, _mm256_set1_epi16(1)); }

// Dot products of one block with columns [column, column + 8) and the 8 that lie 16 further on.
// With 4-bit codes a whole block fits 16-bit sums: 16 * 15 * 127 < 2^15.
template <int Rows>
inline void block_dots(const ActivationBlock* const* rows, int b, const WeightBlock<4>& weights,
                       int column, __m256i (&dots)[Rows][2]) {
  const __m256i nibble = _mm256_set1_epi8(15);
#pragma GCC unroll 1  // unrolled, the sums spill out of the 16 registers
  for (int group = 0; group < kBlock / 4; ++group) {
    const __m256i both = load_codes(weights.codes[group] + 4 * column);
    const __m256i left = both & nibble, right = _mm256_srli_epi16(both, 4) & nibble;
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const __m256i codes = _mm256_set1_epi32(four_codes(rows[r][b], group));
      dots[r][0] = _mm256_add_epi16(dots[r][0], _mm256_maddubs_epi16(left, codes));
      dots[r][1] = _mm256_add_epi16(dots[r][1], _mm256_maddubs_epi16(right, codes));
    }
  }
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const __m256i bias = _mm256_set1_epi32(rows[r][b].bias);
    dots[r][0] = _mm256_add_epi32(widen_pairs(dots[r][0]), bias);
    dots[r][1] = _mm256_add_epi32(widen_pairs(dots[r][1]), bias);
  }
}

// Unsigned 8-bit codes would saturate a pair's sum, so the sign moves to the activation.
template <int Rows>
inline void block_dots(const ActivationBlock* const* rows, int b, const WeightBlock<8>& weights,
                       int column, __m256i (&dots)[Rows][2]) {
#pragma GCC unroll 1  // unrolled, the sums spill out of the 16 registers
  for (int group = 0; group < kBlock / 4; ++group) {
    GEMKILN_UNROLL
    for (int side = 0; side < 2; ++side) {
      const __m256i weight =
          load_codes(weights.codes[group] + 4 * column + 64 * side) ^ _mm256_set1_epi8(-128);
      const __m256i size = _mm256_abs_epi8(weight);
      GEMKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const __m256i codes = _mm256_set1_epi32(four_codes(rows[r][b], group));
        const __m256i pairs = _mm256_maddubs_epi16(size, _mm256_sign_epi8(codes, weight));
        dots[r][side] = _mm256_add_epi32(dots[r][side], widen_pairs(pairs));
      }
    }
  }
}

template <int Bits, int Rows>
void quantized_tile(const ActivationBlock* const* rows, const WeightBlock<Bits>* panel, int blocks,
                    float* out, Prefetch prefetch) {
  Vec sums[Rows][kPanel / kLanes] = {};
  for (int b = 0; b < blocks; ++b) {
    advance(prefetch);
    for (int half = 0; half < 2; ++half) {
      __m256i dots[Rows][2] = {};
      block_dots<Rows>(rows, b, panel[b], half * kLanes, dots);
      GEMKILN_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int v = half + 2 * side;
        const Vec scales = load(panel[b].scales + v * kLanes);
        GEMKILN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][v] =
              fma(_mm256_cvtepi32_ps(dots[r][side]), scales * rows[r][b].scale, sums[r][v]);
        }
      }
    }
  }
  __builtin_memcpy(out, sums, sizeof sums);
}

}  // namespace
}  // namespace gemkiln

#include "simd/vector_kernels.h"

gemkiln::Kernels gemkiln::avx2_kernels() { return vector_kernels("avx2"); }
