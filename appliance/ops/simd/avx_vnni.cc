// AVX2 with VNNI's dot products, on 16 registers of 256 bits.
//
// AVX-512 has the same instruction in another encoding. A processor that has only that one gets the
// same kernel in it, so that the kernel can be tested and timed there.
#include "simd/avx2_vectors.h"

namespace gemkiln {
namespace {

constexpr int kRows = 6;

// Volatile, or GCC would broadcast a block's codes once for both halves, and spill them all.
#define GEMKILN_ADD_DOTS(encoding)                        \
  asm volatile("vpbroadcastd %5, %2\n\t%{" encoding       \
               "%} vpdpbusd %2, %3, %0\n\t"               \
               "%{" encoding "%} vpdpbusd %2, %4, %1"     \
               : "+x"(first), "+x"(second), "=&x"(spread) \
               : "x"(left), "x"(right), "m"(*reinterpret_cast<const char (*)[4]>(codes)))

template <bool Evex>
inline void add_dots(__m256i (&sums)[2], __m256i left, __m256i right, const int8_t* codes) {
  __m256i first = sums[0], second = sums[1], spread;  // an array as operand would stay in memory
  if constexpr (Evex) {
    GEMKILN_ADD_DOTS("evex");
  } else {
    GEMKILN_ADD_DOTS("vex");
  }
  sums[0] = first, sums[1] = second;
}

// The integer sums fill the registers, so the fp32 ones stay in `out`.
template <bool Evex, int Bits, int Rows>
void tile(const ActivationBlock* const* rows, const WeightBlock<Bits>* panel, int blocks,
          float* __restrict out, Prefetch prefetch) {
  const __m256i nibble = _mm256_set1_epi8(15);
  __builtin_memset(out, 0, Rows * kPanel * sizeof(float));
  for (int b = 0; b < blocks; ++b) {
#pragma GCC unroll 1
    for (int half = 0; half < 2; ++half) {
      prefetch.advance(2);
      asm volatile("" ::: "memory");  // likewise for the biases and scales
      __m256i dots[Rows][2];
      GEMKILN_UNROLL
      for (int r = 0; r < Rows; ++r) dots[r][0] = dots[r][1] = _mm256_set1_epi32(rows[r][b].bias);
      GEMKILN_UNROLL
      for (int group = 0; group < kBlock / 4; ++group) {
        __m256i left = load_codes(panel[b].codes[group] + 32 * half), right;
        if constexpr (Bits == 4) {
          right = _mm256_srli_epi16(left, 4) & nibble;
          left &= nibble;
        } else {
          right = load_codes(panel[b].codes[group] + 32 * half + 64);
        }
        GEMKILN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          add_dots<Evex>(dots[r], left, right, rows[r][b].codes + 4 * group);
        }
      }
      GEMKILN_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int column = half * kLanes + side * kPanel / 2;
        const Scales scales(load(panel[b].scales + column));
        GEMKILN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          float* sum = out + r * kPanel + column;
          _mm256_storeu_ps(
              sum, scales.add(_mm256_loadu_ps(sum), dots[r][side], splat(rows[r][b].scale)));
        }
      }
    }
  }
}

template <bool Evex, int Bits>
void product(const ActivationBlock* const* rows, int count, const WeightBlock<Bits>* panel,
             int blocks, float* out, const void* next_panel) {
  for_each_fetching_tile<kRows, Bits>(
      count, blocks, next_panel, [&](auto height, int first, Prefetch prefetch) {
        tile<Evex, Bits, height.rows>(rows + first, panel, blocks, out + first * kPanel, prefetch);
      });
}

template <bool Evex>
Kernels kernels_named(const char* name) {
  Kernels kernels = avx2_kernels();
  kernels.name = name;
  kernels.product_int4 = product<Evex, 4>;
  kernels.product_int8 = product<Evex, 8>;
  return kernels;
}

}  // namespace

Kernels avx_vnni_kernels() { return kernels_named<false>("avx-vnni"); }
Kernels avx_vnni_evex_kernels() { return kernels_named<true>("avx-vnni-evex"); }

}  // namespace gemkiln
