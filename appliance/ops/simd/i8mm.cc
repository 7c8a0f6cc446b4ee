// Arm's int8 matrix instruction, which multiplies 2 columns by 2 rows over 8 inputs.
//
// Zipping two groups of the packed weights gives its operand. The integer sums are exact and are
// scaled as in neon.cc, so the two give the same bits.
#include "simd/neon_vectors.h"

namespace gemkiln {
namespace {

constexpr int kRows = 6;

// Two groups, for columns [column, column + 4) and the 4 that lie 16 further on: 2 to a vector.
template <int Bits>
inline uint8x16x4_t load_weights(const WeightBlock<Bits>& block, int group, int column) {
  const auto zipped = [&](int at) {
    const uint32x4_t one = vreinterpretq_u32_u8(vld1q_u8(block.codes[group] + at));
    const uint32x4_t next = vreinterpretq_u32_u8(vld1q_u8(block.codes[group + 1] + at));
    return uint8x16x2_t{
        {vreinterpretq_u8_u32(vzip1q_u32(one, next)), vreinterpretq_u8_u32(vzip2q_u32(one, next))}};
  };
  const uint8x16x2_t left = zipped(4 * column);
  if constexpr (Bits == 4) {
    const uint8x16_t nibble = vdupq_n_u8(15);
    return {{vandq_u8(left.val[0], nibble), vandq_u8(left.val[1], nibble),
             vshrq_n_u8(left.val[0], 4), vshrq_n_u8(left.val[1], 4)}};
  } else {
    const uint8x16x2_t right = zipped(4 * column + 64);
    return {{left.val[0], left.val[1], right.val[0], right.val[1]}};
  }
}

// A vector holds [2 columns][2 rows]. An odd last row is paired with itself.
template <int Bits, int Rows>
void tile(const ActivationBlock* const* rows, const WeightBlock<Bits>* panel, int blocks,
          float* out, Prefetch prefetch) {
  constexpr int kPairs = (Rows + 1) / 2;
  float32x4_t sums[kPairs][kPanel / 2] = {};
  for (int b = 0; b < blocks; ++b) {
    int8x16_t codes[kPairs][kBlock / 8];
    int32x4_t biases[kPairs];
    float32x4_t row_scales[kPairs];
    GEMKILN_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      const ActivationBlock &one = rows[2 * p][b], &other = rows[2 * p + (2 * p + 1 < Rows)][b];
      GEMKILN_UNROLL
      for (int i = 0; i < kBlock / 8; ++i) {
        codes[p][i] = vcombine_s8(vld1_s8(one.codes + 8 * i), vld1_s8(other.codes + 8 * i));
      }
      biases[p] = int32x4_t{one.bias, other.bias, one.bias, other.bias};
      row_scales[p] = float32x4_t{one.scale, other.scale, one.scale, other.scale};
    }
    for (int column = 0; column < kPanel / 2; column += 4) {
      prefetch.advance(4);
      int32x4_t dots[kPairs][4];
      GEMKILN_UNROLL
      for (int i = 0; i < kBlock / 8; ++i) {
        const uint8x16x4_t weights = load_weights(panel[b], 2 * i, column);
        GEMKILN_UNROLL
        for (int p = 0; p < kPairs; ++p) {
          GEMKILN_UNROLL
          for (int v = 0; v < 4; ++v) {
            dots[p][v] = vusmmlaq_s32(i ? dots[p][v] : biases[p], weights.val[v], codes[p][i]);
          }
        }
      }
      GEMKILN_UNROLL
      for (int v = 0; v < 4; ++v) {
        const int first = column + v / 2 * kPanel / 2;
        const float32x4_t four = load(panel[b].scales + first);
        const Scales scales(v % 2 ? vzip2q_f32(four, four) : vzip1q_f32(four, four));
        GEMKILN_UNROLL
        for (int p = 0; p < kPairs; ++p) {
          float32x4_t& sum = sums[p][first / 2 + v % 2];
          sum = scales.add(sum, dots[p][v], row_scales[p]);
        }
      }
    }
  }
  for (int r = 0; r < Rows; ++r) {
    for (int column = 0; column < kPanel; column += 4) {
      const float32x4_t low = sums[r / 2][column / 2], high = sums[r / 2][column / 2 + 1];
      vst1q_f32(out + r * kPanel + column, r % 2 ? vuzp2q_f32(low, high) : vuzp1q_f32(low, high));
    }
  }
}

template <int Bits>
void product(const ActivationBlock* const* rows, int count, const WeightBlock<Bits>* panel,
             int blocks, float* out, const void* next_panel) {
  // A lone row would leave half of each product unused, and still pay for the zips.
  if (count == 1) {
    static const Kernels neon = neon_kernels();
    if constexpr (Bits == 4) return neon.product_int4(rows, 1, panel, blocks, out, next_panel);
    if constexpr (Bits == 8) return neon.product_int8(rows, 1, panel, blocks, out, next_panel);
  }
  for_each_fetching_tile<kRows, Bits>(
      count, blocks, next_panel, [&](auto height, int first, Prefetch prefetch) {
        tile<Bits, height.rows>(rows + first, panel, blocks, out + first * kPanel, prefetch);
      });
}

}  // namespace

Kernels i8mm_kernels() {
  Kernels kernels = neon_kernels();
  kernels.name = "i8mm";
  kernels.product_int4 = product<4>;
  kernels.product_int8 = product<8>;
  return kernels;
}

}  // namespace gemkiln
