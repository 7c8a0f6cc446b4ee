// AVX2 with FMA.
#include "simd/avx2_vectors.h"

namespace gemkiln {
namespace {

constexpr int kFloatRows = 6, kFloatVectors = 2, kQuantizedRows = 5;

inline __m256i widen_pairs(__m256i x, int16_t factor = 1) {
  return _mm256_madd_epi16(x, _mm256_set1_epi16(factor));
}

// Written as assembly because GCC copies the accumulators around the intrinsics, and spills them.
inline __m256i add_pairs(__m256i sum, __m256i weights, __m256i codes) {
  __m256i pairs;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
      : "+x"(sum), "=x"(pairs)
      : "x"(weights), "x"(codes));
  return sum;
}

// One block's dot products with the low and the high nibbles of 32 bytes in each group. They fit
// 16-bit sums, as 16 * 15 * 127 < 2^15; whole bytes would saturate even a pair's.
template <int Rows, int Bits>
inline void nibble_dots(const ActivationBlock* const* rows, int b, const WeightBlock<Bits>& weights,
                        int first_byte, __m256i (&dots)[Rows][2]) {
  const __m256i nibble = _mm256_set1_epi8(15);
  GEMKILN_UNROLL
  for (int group = 0; group < kBlock / 4; ++group) {
    const __m256i both = load_codes(weights.codes[group] + first_byte);
    const __m256i low = both & nibble, high = _mm256_srli_epi16(both, 4) & nibble;
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const __m256i codes = _mm256_set1_epi32(four_codes(rows[r][b], group));
      dots[r][0] = add_pairs(dots[r][0], low, codes);
      dots[r][1] = add_pairs(dots[r][1], high, codes);
    }
  }
}

template <int Bits, int Rows>
void quantized_tile(const ActivationBlock* const* rows, const WeightBlock<Bits>* panel, int blocks,
                    float* out, Prefetch prefetch) {
  Vec sums[Rows][kPanel / kLanes] = {};
  for (int b = 0; b < blocks; ++b) {
    const auto add = [&](int r, int v, __m256i dot) {
      const ActivationBlock& x = rows[r][b];
      const __m256i whole = _mm256_add_epi32(dot, _mm256_set1_epi32(x.bias));
      const Scales scales(load(panel[b].scales + v * kLanes));
      sums[r][v] = scales.add(sums[r][v], whole, splat(x.scale));
    };
    constexpr int kParts = Bits / 2;
    for (int v = 0; v < kParts; ++v) {
      prefetch.advance(kParts);
      __m256i dots[Rows][2] = {};
      nibble_dots<Rows>(rows, b, panel[b], 32 * v, dots);
      GEMKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if constexpr (Bits == 4) {
          add(r, v, widen_pairs(dots[r][0]));
          add(r, v + 2, widen_pairs(dots[r][1]));
        } else {
          add(r, v, _mm256_add_epi32(widen_pairs(dots[r][0]), widen_pairs(dots[r][1], 16)));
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
