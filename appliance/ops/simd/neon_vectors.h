// The 128-bit vectors that NEON and i8mm share.
#pragma once

#include <arm_neon.h>

#include "simd/tiling.h"

namespace gemkiln {
namespace {

using Vec = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;

inline Vec splat(float value) { return vdupq_n_f32(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline float sum_lanes(Vec x) { return vaddvq_f32(x); }
inline float max_lanes(Vec x) { return vmaxvq_f32(x); }

inline uint32_t lanes_reaching(Vec x, Vec floor) {
  return vaddvq_u32(vandq_u32(vcgeq_f32(x, floor), uint32x4_t{1, 2, 4, 8}));
}

inline Vec load(const Bf16* x) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(reinterpret_cast<const uint16_t*>(x)), 16));
}

inline void store_low_bytes(int8_t* out, const Vec (&x)[8]) {
  const auto halves = [&](int v) {
    return vreinterpretq_s8_s16(
        vuzp1q_s16(vreinterpretq_s16_f32(x[v]), vreinterpretq_s16_f32(x[v + 1])));
  };
  vst1q_s8(out, vuzp1q_s8(halves(0), halves(2)));
  vst1q_s8(out + 16, vuzp1q_s8(halves(4), halves(6)));
}

// The even or the odd lanes of `x`, and then those of `y`.
template <int Odd>
inline Vec unzip(Vec x, Vec y) {
  return Odd ? vuzp2q_f32(x, y) : vuzp1q_f32(x, y);
}

}  // namespace
}  // namespace gemkiln

#include "simd/scales.h"
