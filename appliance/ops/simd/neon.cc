// Arm NEON with the dot-product extension.
#include <arm_neon.h>

#include "simd/tiling.h"

namespace gemkiln {
namespace {

using Vec = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr int kFloatRows = 5, kFloatVectors = 4, kQuantizedRows = 4;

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

// Signed weights of one group, for columns [column, column + 4) and the 4 that lie 16 further on.
template <int Bits>
inline int8x16x2_t load_weights(const WeightBlock<Bits>& block, int group, int column) {
  uint8x16_t left = vld1q_u8(block.codes[group] + 4 * column), right;
  if constexpr (Bits == 4) {
    right = vshrq_n_u8(left, 4);
    left = vandq_u8(left, vdupq_n_u8(15));
  } else {
    right = vld1q_u8(block.codes[group] + 4 * column + 64);
  }
  const uint8x16_t zero = vdupq_n_u8(block.kZero);
  return {{vreinterpretq_s8_u8(vsubq_u8(left, zero)), vreinterpretq_s8_u8(vsubq_u8(right, zero))}};
}

template <int Group, int Bits, int Rows>
inline void add_groups(const WeightBlock<Bits>& block, int column,
                       const int8x16_t (&codes)[Rows][2], int32x4_t (&dots)[Rows][2]) {
  const int8x16x2_t weights = load_weights(block, Group, column);
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    dots[r][0] = vdotq_laneq_s32(dots[r][0], weights.val[0], codes[r][Group / 4], Group % 4);
    dots[r][1] = vdotq_laneq_s32(dots[r][1], weights.val[1], codes[r][Group / 4], Group % 4);
  }
  if constexpr (Group + 1 < kBlock / 4) add_groups<Group + 1>(block, column, codes, dots);
}

template <int Bits, int Rows>
void quantized_tile(const ActivationBlock* const* rows, const WeightBlock<Bits>* panel, int blocks,
                    float* out, Prefetch prefetch) {
  Vec sums[Rows][kPanel / kLanes] = {};
  for (int b = 0; b < blocks; ++b) {
    advance(prefetch);
    int8x16_t codes[Rows][2];
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      codes[r][0] = vld1q_s8(rows[r][b].codes);
      codes[r][1] = vld1q_s8(rows[r][b].codes + 16);
    }
    for (int quarter = 0; quarter < 4; ++quarter) {
      int32x4_t dots[Rows][2] = {};
      add_groups<0>(panel[b], quarter * kLanes, codes, dots);
      GEMKILN_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int v = quarter + 4 * side;
        const Vec scales = load(panel[b].scales + v * kLanes);
        GEMKILN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][v] = fma(vcvtq_f32_s32(dots[r][side]), scales * rows[r][b].scale, sums[r][v]);
        }
      }
    }
  }
  __builtin_memcpy(out, sums, sizeof sums);
}

}  // namespace
}  // namespace gemkiln

#include "simd/vector_kernels.h"

gemkiln::Kernels gemkiln::neon_kernels() { return vector_kernels("neon"); }
