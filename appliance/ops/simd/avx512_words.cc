// Attention in 16-bit integers on AVX-512 with VNNI, which multiplies them twice as fast as fp32.
//
// Queries lie along the lanes, so the softmax needs no reduction and no head size is padded.
#include "simd/avx512_vectors.h"

namespace gemkiln {
namespace {

constexpr int kVectors = kStrip / kLanes, kRows = 6;
// A tile's largest weight is 2^kWeightOctaves, which just fits 16 bits.
constexpr float kWeightOctaves = 14.99f;

inline __mmask16 first_lanes(int count) { return count >= kLanes ? 0xFFFF : (1 << count) - 1; }
inline Vec read(const float* x, __mmask16 lanes) { return _mm512_maskz_loadu_ps(lanes, x); }
inline Vec read(const Bf16* x, __mmask16 lanes) {
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, x)), 16);
}

// Each word gets a lane of `even` and the same lane of `odd`, rounded.
inline __m512i as_words(Vec even, Vec odd) {
  const __m512i order = _mm512_set4_epi32(0x0F0E0706, 0x0D0C0504, 0x0B0A0302, 0x09080100);
  return _mm512_shuffle_epi8(_mm512_packs_epi32(_mm512_cvtps_epi32(even), _mm512_cvtps_epi32(odd)),
                             order);
}

template <typename T>
void quantize_columns(const T* rows, size_t stride, int depth, int columns, float length,
                      const WordMatrix& out) {
  for (int column = 0; column < columns; column += kLanes) {
    const __mmask16 lanes = first_lanes(columns - column);
    const auto at = [&](int row) {
      return row < depth ? read(rows + row * stride + column, lanes) : Vec{};
    };
    Vec evens{}, odds{};
    for (int row = 0; row < depth; row += 2) {
      const Vec even = at(row), odd = at(row + 1);
      evens = fma(even, even, evens), odds = fma(odd, odd, odds);
    }
    const Vec norms = _mm512_sqrt_ps(evens + odds);
    const Vec inverses = norms > 1e-18f ? length / norms : Vec{};
    _mm512_storeu_ps(out.scales + column, norms / length);
    for (int row = 0; row < depth; row += 2) {
      _mm512_storeu_si512(out.words + row / 2 * out.stride + column,
                          as_words(at(row) * inverses, at(row + 1) * inverses));
    }
  }
}

// 2^x to 4e-6, and no less than 2^-60, below which products would turn subnormal and slow.
inline Vec power_of_two(Vec x) {
  x = _mm512_max_ps(splat(-60), x);  // in this order a NaN passes through
  const Vec rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  constexpr float kSeries[] = {0.05224242f, 0.24128021f, 0.69304484f, 1};
  Vec series = splat(0.01342668f);
  GEMKILN_UNROLL
  for (const float term : kSeries) series = fma(series, rest, splat(term));
  return _mm512_scalef_ps(series, x);
}

// Calls take(column, vector, dots) with each of the matrix's columns times the strip.
template <typename Take>
inline void multiply(const WordMatrix& matrix, int columns, const int32_t* strip, int depth,
                     const Take& take) {
  for_each_tile<kRows>(columns, [&](auto height, int first) __attribute__((always_inline)) {
    __m512i dots[height.rows][kVectors] = {};
    const int32_t *words = matrix.words + first, *lanes = strip;
    const size_t stride = matrix.stride;
    for (int row = 0; row < depth; row += 2, words += stride, lanes += kStrip) {
      __m512i right[kVectors];
      GEMKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) right[v] = _mm512_loadu_si512(lanes + v * kLanes);
      GEMKILN_UNROLL
      for (int r = 0; r < height.rows; ++r) {
        const __m512i left = _mm512_set1_epi32(words[r]);
        GEMKILN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          // Written as assembly because GCC copies the accumulator around the intrinsic.
          asm("vpdpwssd %2, %1, %0" : "+v"(dots[r][v]) : "v"(left), "v"(right[v]));
        }
      }
    }
    GEMKILN_UNROLL
    for (int r = 0; r < height.rows; ++r) {
      const Vec scale = splat(matrix.scales[first + r]);
      GEMKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) take(first + r, v, _mm512_cvtepi32_ps(dots[r][v]) * scale);
    }
  });
}

void attend(const WordMatrix& keys, const WordMatrix& values, int count, int size,
            const WordStrip& strip) {
  Vec scores[kStrip][kVectors], shrinks[kVectors], factors[kVectors];
  __m512i weights[kStrip / 2][kVectors];
  multiply(keys, count, strip.queries.words, size,
           [&](int key, int v, Vec score) { scores[key][v] = score; });
  Vec highest[kVectors];
  GEMKILN_UNROLL
  for (int v = 0; v < kVectors; ++v) highest[v] = scores[0][v];
  for (int key = 1; key < count; ++key) {
    GEMKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) highest[v] = _mm512_max_ps(highest[v], scores[key][v]);
  }
  for (int v = 0; v < kVectors; ++v) {
    const Vec scale = _mm512_loadu_ps(strip.queries.scales + v * kLanes) * 1.44269504f;
    const Vec own_peak = highest[v] * scale, shift = kWeightOctaves - own_peak;
    // Weights are relative to the tile's own peak, so that a faint tile keeps all its bits.
    Vec total{};
    for (int key = 0; key < count; key += 2) {
      const Vec even = power_of_two(fma(scores[key][v], scale, shift));
      const Vec odd = key + 1 < count ? power_of_two(fma(scores[key + 1][v], scale, shift)) : Vec{};
      weights[key / 2][v] = as_words(even, odd);
      total += even + odd;
    }
    float *peaks = strip.peaks + v * kLanes, *totals = strip.totals + v * kLanes;
    const Vec before = _mm512_loadu_ps(peaks), peak = _mm512_max_ps(before, own_peak);
    shrinks[v] = power_of_two(before - peak), factors[v] = power_of_two(own_peak - peak);
    _mm512_storeu_ps(peaks, peak);
    _mm512_storeu_ps(totals, fma(total, factors[v], _mm512_loadu_ps(totals) * shrinks[v]));
  }
  float* const sums = strip.sums;
  multiply(values, size, reinterpret_cast<const int32_t*>(weights), count,
           [&](int element, int v, Vec mixed) {
             float* sum = sums + element * kStrip + v * kLanes;
             _mm512_storeu_ps(sum, fma(mixed, factors[v], _mm512_loadu_ps(sum) * shrinks[v]));
           });
}

}  // namespace

const WordKernels kAvx512Words{quantize_columns<float>, quantize_columns<Bf16>, attend};

}  // namespace gemkiln
