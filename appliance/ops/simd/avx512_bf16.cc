// AVX-512 with bf16 dot products. They are twice as fast as fp32's on AMD's processors only.
#include "simd/tiling.h"
#include "simd/x86_intrinsics.h"

namespace gemkiln {
namespace {

// A bit for each of the first `count` of 64 lanes.
inline uint64_t first_lanes(int64_t count) {
  return count <= 0 ? 0 : count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

// Written as assembly because GCC copies the accumulator around each use of the intrinsic.
inline void add_pairs(__m512& sum, __m512i left, __m512i right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
}

void narrow(const float* x, size_t n, Bf16* out) {
  for (size_t i = 0; i < n; i += kPairLanes) {
    const __mmask16 lanes = first_lanes(n - i);
    const __m256bh rounded = _mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(lanes, x + i));
    _mm256_mask_storeu_epi16(out + i, lanes, (__m256i)rounded);
  }
}

void interleave(const Bf16* rows, size_t stride, int begin, int end, int columns, Bf16* out) {
  const __m512i ramp = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __m512i low = ramp | _mm512_slli_epi32(ramp | _mm512_set1_epi32(32), 16);
  const __m512i high = low | _mm512_set1_epi16(16);
  const int first = begin / 2 * 2, depth = (end + 1) / 2 * 2 - first;
  const int padded = (columns + kPairLanes - 1) / kPairLanes * kPairLanes;
  for (int row = first; row < end; row += 2) {
    const bool has_even = row >= begin, has_odd = row + 1 < end;
    const Bf16 *evens = rows + row * stride, *odds = has_odd ? evens + stride : evens;
    for (int strip = 0; strip < padded; strip += kStrip) {
      const int width = padded - strip < kStrip ? padded - strip : kStrip;
      Bf16* pairs = out + strip * depth + (row - first) * width;
      for (int i = 0; i < width; i += 2 * kPairLanes) {
        const __mmask32 lanes = first_lanes(columns - strip - i);
        const __m512i even = _mm512_maskz_loadu_epi16(has_even ? lanes : 0, evens + strip + i);
        const __m512i odd = _mm512_maskz_loadu_epi16(has_odd ? lanes : 0, odds + strip + i);
        _mm512_storeu_si512(pairs + 2 * i, _mm512_permutex2var_epi16(even, low, odd));
        if (i + kPairLanes == width) break;
        _mm512_storeu_si512(pairs + 2 * (i + kPairLanes),
                            _mm512_permutex2var_epi16(even, high, odd));
      }
    }
  }
}

template <int Rows, int Vectors>
void pairs_tile(const Bf16* rows, size_t stride, const Bf16* strip, int depth, float* out,
                size_t out_stride, bool accumulate) {
  __m512 sums[Rows][Vectors];
  const __mmask16 kept = accumulate ? 0xFFFF : 0;
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = _mm512_maskz_loadu_ps(kept, out + r * out_stride + v * kPairLanes);
    }
  }
  for (int i = 0; i < depth; i += 2, strip += 2 * Vectors * kPairLanes) {
    __m512i right[Vectors];
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = _mm512_loadu_si512(strip + 2 * v * kPairLanes);
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      int32_t pair;
      __builtin_memcpy(&pair, rows + r * stride + i, sizeof pair);
      const __m512i left = _mm512_set1_epi32(pair);
      GEMKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) add_pairs(sums[r][v], right[v], left);
    }
  }
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      _mm512_storeu_ps(out + r * out_stride + v * kPairLanes, sums[r][v]);
    }
  }
}

void product(const Bf16* rows, size_t stride, int count, const Bf16* strips, int depth, int columns,
             float* out, size_t out_stride, bool accumulate) {
  for (int strip = 0; strip < columns; strip += kStrip) {
    const int width = columns - strip < kStrip ? columns - strip : kStrip;
    with_height<kStrip / kPairLanes>(width / kPairLanes, 0, [&](auto vectors, int) {
      constexpr int kVectors = vectors.rows, kRows = kVectors > 2 ? 6 : kVectors > 1 ? 8 : 11;
      for_each_tile<kRows>(count, [&](auto height, int first) {
        pairs_tile<height.rows, kVectors>(rows + first * stride, stride, strips + strip * depth,
                                          depth, out + first * out_stride + strip, out_stride,
                                          accumulate);
      });
    });
  }
}

constexpr PairKernels kPairKernels{narrow, interleave, product};

}  // namespace

Kernels avx512_bf16_kernels() {
  Kernels kernels = avx512_kernels();
  kernels.name = "avx512-bf16";
  kernels.pairs = &kPairKernels;
  return kernels;
}

}  // namespace gemkiln
