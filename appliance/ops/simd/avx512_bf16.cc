// AVX-512 with bf16 dot products, which are twice as fast as fp32's.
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

// e^x for x <= 0, to 5e-5: far finer than the bf16 that it becomes. A NaN passes through.
inline __m512 exponential(__m512 x) {
  const __m512 octaves = _mm512_max_ps(_mm512_set1_ps(-110), x * 1.44269504f);
  const __m512 whole = _mm512_roundscale_ps(octaves, _MM_FROUND_TO_NEAREST_INT),
               rest = octaves - whole;
  __m512 series = _mm512_set1_ps(0.00961813f);
  constexpr float kTaylor[] = {0.05550411f, 0.24022651f, 0.69314718f, 1};
  GEMKILN_UNROLL
  for (const float term : kTaylor) series = _mm512_fmadd_ps(series, rest, _mm512_set1_ps(term));
  return _mm512_scalef_ps(series, whole);
}

void weigh(const float* scores, int count, RunningSoftmax* softmax, float* sums, int width,
           Bf16* weights) {
  const __m512i ones = _mm512_set1_epi16(0x3F80);
  for (int q = 0; q < count; ++q, scores += kStrip, weights += kStrip, sums += width) {
    RunningSoftmax& own = softmax[q];
    const uint64_t seen = first_lanes(own.end) & ~first_lanes(own.begin);
    __m512 x[4], peak = _mm512_set1_ps(own.peak), peaks = peak,
                 totals = _mm512_loadu_ps(own.totals);
    GEMKILN_UNROLL
    for (int v = 0; v < 4; ++v) {
      x[v] = _mm512_loadu_ps(scores + v * kPairLanes);
      peaks = _mm512_mask_max_ps(peaks, seen >> v * kPairLanes, x[v], peaks);
    }
    if (_mm512_cmp_ps_mask(peaks, peak, _CMP_GT_OQ)) {
      own.peak = _mm512_reduce_max_ps(peaks);
      const __m512 shrink = exponential(peak - own.peak);
      peak = _mm512_set1_ps(own.peak);
      totals *= shrink;
      for (int i = 0; i < width; i += kPairLanes) {
        _mm512_storeu_ps(sums + i, _mm512_loadu_ps(sums + i) * shrink);
      }
    }
    GEMKILN_UNROLL
    for (int v = 0; v < 4; v += 2) {
      const __m512bh rounded = _mm512_maskz_cvtne2ps_pbh(
          seen >> v * kPairLanes, exponential(x[v + 1] - peak), exponential(x[v] - peak));
      _mm512_storeu_si512(weights + v * kPairLanes, (__m512i)rounded);
      // The total is of the rounded weights, so that their errors do not scale the result.
      add_pairs(totals, (__m512i)rounded, ones);
    }
    _mm512_storeu_ps(own.totals, totals);
  }
}

constexpr PairKernels kPairKernels{narrow, interleave, product, weigh};

}  // namespace

Kernels avx512_bf16_kernels() {
  Kernels kernels = avx512_kernels();
  kernels.name = "avx512-bf16";
  kernels.pairs = &kPairKernels;
  return kernels;
}

}  // namespace gemkiln
