// The 256-bit vectors that AVX2 and AVX-VNNI share.
#pragma once

#include "simd/tiling.h"
#include "simd/x86_intrinsics.h"

namespace gemkiln {
namespace {

using Vec = __m256;
constexpr int kLanes = 8;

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

inline uint32_t lanes_reaching(Vec x, Vec floor) {
  return _mm256_movemask_ps(_mm256_cmp_ps(x, floor, _CMP_GE_OQ));
}

inline Vec load(const Bf16* x) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

// Packing works within 128-bit halves, which the permutation undoes.
inline void store_low_bytes(int8_t* out, const Vec (&x)[4]) {
  const auto low = [&](int v) { return (__m256i)x[v] & _mm256_set1_epi32(0xFF); };
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packus_epi32(low(0), low(1)), _mm256_packus_epi32(low(2), low(3)));
  _mm256_storeu_si256(
      reinterpret_cast<__m256i*>(out),
      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// The even or the odd lanes of `x`, and then those of `y`.
template <int Odd>
inline Vec unzip(Vec x, Vec y) {
  return (Vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(x, y, Odd ? 0xDD : 0x88), 0xD8);
}

inline __m256i load_codes(const uint8_t* codes) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
}

}  // namespace
}  // namespace gemkiln

#include "simd/scales.h"
