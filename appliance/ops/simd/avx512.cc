// AVX-512 with VNNI.
#include "simd/avx512_vectors.h"

namespace gemkiln {
namespace {

constexpr int kFloatRows = 8, kFloatVectors = 2, kQuantizedRows = 6;

// Written as assembly because GCC copies the accumulator around each use of the intrinsic.
inline void add_dot(__m512i& sum, __m512i weights, __m512i codes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
}

// One of a block's two vectors of scales. A permutation widens them in one step.
template <int Half>
inline Vec widened(const Bf16* scales) {
  const __v16si lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Vec)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)((lanes + Half * kLanes) << 16),
                                             _mm512_loadu_si512(scales));
}

// `panel` has the weights from `first_block` on, and `out` the sums of any blocks before that. With
// `Keep`, 4-bit weights are also stored in `unpacked`, a byte to a code.
template <int Bits, int Rows, bool Keep = false>
void quantized_tile(const ActivationBlock* const* all_rows, const WeightBlock<Bits>* panel,
                    int blocks, float* out, Prefetch prefetch, int first_block = 0,
                    WeightBlock<8>* unpacked = nullptr) {
  const __m512i nibble = _mm512_set1_epi8(15);
  const __mmask16 earlier = first_block ? 0xFFFF : 0;
  const ActivationBlock* rows[Rows];
  Vec sums[Rows][2];
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    rows[r] = all_rows[r] + first_block;
    sums[r][0] = _mm512_maskz_loadu_ps(earlier, out + r * kPanel);
    sums[r][1] = _mm512_maskz_loadu_ps(earlier, out + r * kPanel + kLanes);
  }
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
        if constexpr (Keep) {
          _mm512_storeu_si512(unpacked[b].codes[group], left);
          _mm512_storeu_si512(unpacked[b].codes[group] + 64, right);
        }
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
    if constexpr (Keep)
      _mm512_storeu_si512(unpacked[b].scales, _mm512_loadu_si512(panel[b].scales));
    const Scales left(widened<0>(panel[b].scales)), right(widened<1>(panel[b].scales));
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

// With several tiles, only the first unpacks the nibbles, which is a sixth of its work. The panel
// goes in slices, so that the others find the codes in the first cache.
void product_int4(const ActivationBlock* const* rows, int count, const WeightBlock<4>* panel,
                  int blocks, float* out, const void* next_panel) {
  constexpr int kSlice = 22;
  alignas(64) WeightBlock<8> unpacked[kSlice];
  const bool keep = count > kQuantizedRows;
  const int slice = keep ? kSlice : blocks;
  for (int at = 0; at < blocks; at += slice) {
    const int length = blocks - at < slice ? blocks - at : slice;
    const auto tile = [&](auto height, int first, Prefetch prefetch) {
      constexpr int kRows = height.rows;
      if (first) {
        quantized_tile<8, kRows>(rows + first, unpacked, length, out + first * kPanel, prefetch,
                                 at);
      } else if (keep) {
        quantized_tile<4, kRows, true>(rows, panel + at, length, out, prefetch, at, unpacked);
      } else {
        quantized_tile<4, kRows>(rows, panel, length, out, prefetch);
      }
    };
    for_each_fetching_tile<kQuantizedRows, 4>(
        count, length, static_cast<const WeightBlock<4>*>(next_panel) + at, tile);
  }
}

}  // namespace
}  // namespace gemkiln

#include "simd/vector_kernels.h"

gemkiln::Kernels gemkiln::avx512_kernels() {
  Kernels kernels = vector_kernels("avx512");
  kernels.product_int4 = product_int4;
  kernels.words = &kAvx512Words;
  return kernels;
}
