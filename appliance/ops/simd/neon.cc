// Arm NEON with the dot-product extension.
#include "simd/neon_vectors.h"

namespace gemkiln {
namespace {

constexpr int kFloatRows = 5, kFloatVectors = 4, kQuantizedRows = 4;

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
    prefetch.advance();
    int8x16_t codes[Rows][2];
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      codes[r][0] = vld1q_s8(rows[r][b].codes);
      codes[r][1] = vld1q_s8(rows[r][b].codes + 16);
    }
    for (int quarter = 0; quarter < 4; ++quarter) {
      int32x4_t dots[Rows][2];
      GEMKILN_UNROLL
      for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = vdupq_n_s32(kRounderBits);
      add_groups<0>(panel[b], quarter * kLanes, codes, dots);
      GEMKILN_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int v = quarter + 4 * side;
        const Scales scales(load(panel[b].scales + v * kLanes));
        GEMKILN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r][v] = scales.add(sums[r][v], dots[r][side], splat(rows[r][b].scale));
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
