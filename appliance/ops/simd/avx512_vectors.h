// The vectors of AVX-512.
#pragma once

#include "simd/tiling.h"
#include "simd/x86_intrinsics.h"

namespace gemkiln {
namespace {

using Vec = __m512;
constexpr int kLanes = 16;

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

// The even or the odd lanes of `x`, and then those of `y`.
template <int Odd>
inline Vec unzip(Vec x, Vec y) {
  const __m512i evens =
      _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  return _mm512_permutex2var_ps(x, evens | _mm512_set1_epi32(Odd), y);
}

}  // namespace
}  // namespace gemkiln

#include "simd/scales.h"
