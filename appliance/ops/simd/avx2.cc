// AVX2 with FMA.
#include "simd/avx2_vectors.h"

namespace gemkiln {
namespace {

constexpr int kFloatRows = 6, kFloatVectors = 2, kQuantizedRows = 5;

inline __m256i splat_code(int32_t word) { return _mm256_set1_epi32(word); }
inline __m256i widen_pairs(__m256i x, int16_t factor) {
  return _mm256_madd_epi16(x, _mm256_set1_epi16(factor));
}

}  // namespace
}  // namespace gemkiln

#include "simd/nibble_tile.h"
#include "simd/vector_kernels.h"

gemkiln::Kernels gemkiln::avx2_kernels() { return vector_kernels("avx2"); }
